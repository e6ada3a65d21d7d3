"""Gateways, tracing, and the engines' request logs."""

import base64
import json
from dataclasses import replace
from unittest.mock import ANY

import pytest

from eagle_train.errors import InputError
from eagle_train.records import Sampling


def completion(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


def rendered(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_litellm_rows_that_lost_their_text_are_explained(load, chat):
    def spend(text, **fields):
        body = chat(text, temperature=0.2) if text else {}
        row = {
            "call_type": "acompletion",
            "spend": 0,
            "messages": {},
            "proxy_server_request": json.dumps(body),
        }
        return row | {"response": completion("A"), **fields}

    cut = "start... (litellm_truncated skipped 80 chars) ...end"
    found = load(
        [
            spend("a"),
            spend("b", response=completion(cut)),
            spend(cut),
            spend("redacted-by-litellm"),
            spend(None),
            spend("c", status="failure"),
            spend("d", cache_hit="True"),
            spend("e", call_type="aembedding"),
        ]
    )
    assert found.texts == [["a", "A"], ["b"]]
    assert found.requests[0].sampling == Sampling(temperature=0.2)
    reasons = [
        "litellm_cut",
        "litellm_redacted",
        "litellm_no_text",
        "failed_request",
        "cache_hit",
        "not_chat",
    ]
    assert found.lines == {reason: [line] for line, reason in enumerate(reasons, 3)}
    with pytest.raises(InputError, match="store_prompts_in_spend_logs"):
        load([spend(None)])


def test_requests_fold_although_each_has_its_own_trace_id_for_a_session(load, chat):
    rows = [
        chat(
            *texts, call_type="completion", session_id=f"t{len(texts)}", model_parameters={"seed": len(texts)}
        )
        for texts in (["a"], ["a", "A", "b"])
    ]
    assert [(r.conversation, r.sampling.seed) for r in load(rows).requests] == [("t3", 1), ("t3", 3)]


def test_a_page_of_the_langfuse_api(load, chat):
    common = {"traceId": "t", "startTime": "2026-01-01", "sessionId": "s", "type": "GENERATION"}
    parameters = {"temperature": "0.3", "max_tokens": "Infinity"}
    data = [
        common | {"input": chat("a")["messages"], "output": "A", "modelParameters": parameters},
        common | {"input": {"city": "Oslo"}, "type": "SPAN"},
        common | {"input": None},
    ]
    found = load(json.dumps({"data": data, "meta": {"page": 1}}, indent=2), suffix=".json")
    assert (found.texts, found.skipped) == ([["a", "A"]], {"langfuse_no_text": 1})
    assert (found.requests[0].conversation, found.requests[0].sampling) == ("s", Sampling(temperature=0.3))


def test_opentelemetry_spans_new_and_old(load):
    def span(**attributes):
        return {"attributes": [{"key": f"gen_ai.{key}", "value": value} for key, value in attributes.items()]}

    messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "new"}]}])
    spans = [
        span(**{"input.messages": {"stringValue": messages}, "request.max_tokens": {"intValue": "9"}}),
        span(**{"operation.name": {"stringValue": "execute_tool"}}),
        span(**{"operation.name": {"stringValue": "chat"}}),
    ]
    old = {
        "prompt.0.role": "user",
        "prompt.0.content": "old",
        "completion.0.role": "assistant",
        "completion.0.content": "A",
    }
    rows = [
        {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]},
        {"name": "chat", "attributes": {f"gen_ai.{key}": value for key, value in old.items()}},
    ]
    found = load(rows)
    assert (found.texts, found.skipped) == ([["new"], ["old", "A"]], {"otel_no_text": 1})
    assert found.requests[0].sampling == Sampling(max_tokens=9)


def log(*lines):
    return "".join(f"(APIServer pid=1) INFO 05-06 07:08:09 [logger.py:1] {line}\n" for line in lines)


def received(key):
    params = "n=1, temperature=0.5, stop=['a, seed=3'], max_tokens=8, output_kind=<Kind.FINAL: 2>"
    return f"Received request {key}: params: SamplingParams({params}), lora_request: None."


def details(key, prompt, ids=None):
    return f"Request {key} details: prompt: {prompt!r}, prompt_token_ids: {ids}, prompt_embeds shape: None."


def test_vllm_lines_interleave(load, chat):
    found = load(
        log(
            "Starting the server",
            f"Request 1 JSON body: {json.dumps(chat('a'))}",
            f"Request 2 JSON body: {json.dumps(chat('b'))}",
            details("chatcmpl-2", rendered("b")),
            received("chatcmpl-1"),
            received("chatcmpl-2"),
            "Generated response chatcmpl-2 (streaming delta): output: 'It', finish_reason: None",
            "Generated response chatcmpl-1: output: '[tool_calls: f({})]', finish_reason: tool_calls",
            """Generated response chatcmpl-2 (streaming complete): output: "It's B", finish_reason: stop""",
            f"Request 3 JSON body: {json.dumps(chat('c'))}",
            details("chatcmpl-from-a-header", rendered("c")),
            received("chatcmpl-from-a-header"),
        ),
        suffix=".log",
    )
    assert (found.texts, found.skipped) == ([["a"], ["b", "It's B"], ["c"]], {})


def test_vllms_own_sampling_wins_over_a_bodys_and_turns_still_fold(load, chat):
    def served(key, body, params):
        return (
            f"Request {key} JSON body: {json.dumps(body)}",
            f"Received request {key}: params: SamplingParams({params})",
        )

    found = load(
        log(
            *served(
                "a", chat("q"), "n=1, temperature=0.6, top_k=20, seed=None, max_tokens=500, regex='x=1.2.3'"
            ),
            *served("b", chat("q", "r", "s", temperature=0.001), "temperature=0.01, max_tokens=480"),
        ),
        suffix=".log",
    )
    assert [request.sampling for request in found.requests] == [
        Sampling(temperature=0.6, top_k=20, max_tokens=500),
        Sampling(temperature=0.01, max_tokens=480),
    ]
    assert load(found.rows).requests == [replace(r, source=ANY) for r in found.requests]


def test_vllm_rendered_prompts_and_their_faults(load, chat):
    found = load(
        log(
            details("a", rendered('it\'s "é"')),
            received("a"),
            details("b", None, [4, 5]),
            details("c", rendered("a long question")[:25]),
            received("d"),
            f"Request e JSON body: {json.dumps(chat('cut here'))[:30]}",
            received("chatcmpl-e"),
        ),
        suffix=".log",
    )
    assert [request.rendered for request in found.requests] == [rendered('it\'s "é"'), [4, 5]]
    assert found.requests[0].sampling == Sampling(temperature=0.5, stop=("a, seed=3",), max_tokens=8)
    assert found.lines == {"vllm_cut": [4, 6], "vllm_no_text": [5]}


def sglang(*events):
    return "".join(f"[2026-05-06 07:08:09] {json.dumps({'timestamp': 't', **event})}\n" for event in events)


def finished(prompt, reply="A"):
    return {
        "event": "request.finished",
        "obj": {"text": prompt, "sampling_params": {"max_new_tokens": 4}},
        "out": {"text": reply},
    }


def test_sglang_results_find_their_bodies_out_of_order(load, chat):
    bodies = [{"event": "request.received.openai", "obj": chat(text)} for text in ("one", "one more", "two")]
    results = [finished(rendered(text), text.upper()) for text in ("two", "one more", "one")]
    found = load(sglang(*bodies, *results), suffix=".log")
    assert sorted(found.texts) == [["one", "ONE"], ["one more", "ONE MORE"], ["two", "TWO"]]
    assert found.skipped == {}


def test_sglang_cuts_are_counted_once(load, chat):
    cut = "x" * 1024 + "..." + "y" * 1024
    events = [
        {"event": "request.received.openai", "obj": chat(cut)},
        finished(cut),
        finished(cut),
        finished(None),
    ]
    found = load(sglang(*events, finished(rendered("fine..."))), suffix=".log")
    assert found.lines == {"sglang_cut": [1, 3], "sglang_no_text": [4]}
    assert [(r.rendered, r.sampling.max_tokens) for r in found.requests] == [(rendered("fine..."), 4)]


def test_sglang_reprs_are_parsed_and_never_run(load, chat, tmp_path):
    touched = tmp_path / "touched"
    lines = [
        f"Finish: obj=GenerateReqInput(text={rendered('a')!r}, x=open({str(touched)!r}, 'w')), out={{'text': 'A'}}",
        "Finish: obj=GenerateReqInput(text='start' ... 'end'), out={'text': 'A'}",
        f"Receive OpenAI: obj={chat('b')!r}",
    ]
    found = load("".join(f"[2026-05-06 07:08:09] {line}\n" for line in lines), suffix=".log")
    assert (found.texts, found.lines) == ([["a", "A"], ["b"]], {"sglang_cut": [2]})
    assert not touched.exists()


def test_sglang_requests_without_a_body_are_not_taken_for_anothers_result(load, chat):
    health = {"event": "request.finished", "obj": {"rid": "HEALTH_CHECK_1", "input_ids": [0]}, "out": {}}
    body = {"event": "request.received.openai", "obj": chat("one")}
    found = load(sglang(body, finished("native"), health, finished(rendered("one"), "ONE")), suffix=".log")
    assert (found.texts, found.skipped) == ([["native", "A"], ["one", "ONE"]], {"not_chat": 1})


def body(key, row):
    return f"Request {key} JSON body: {json.dumps(row)}"


def test_a_responses_request_counts_once_in_every_release(load):
    sent = body("resp_1", {"input": "a"})
    both = [line for key in ("resp_1", "resp_1_0") for line in (details(key, rendered("a")), received(key))]
    for lines in ([sent, *both[2:]], both, [sent, *both]):
        found = load(
            log(*lines, "Generated response resp_1: output: 'A', finish_reason: stop"), suffix=".log"
        )
        assert (found.texts, found.skipped) == ([["a", "A"]], {})
    chained = [
        body("resp_2", {"input": "b", "previous_response_id": "resp_1"}),
        details("resp_2_0", rendered("ab")),
    ]
    assert load(log(*chained), suffix=".log").requests[0].rendered == rendered("ab")


def test_requests_named_by_a_header_find_their_bodies_and_refused_ones_are_counted(load, chat):
    bodies = [body(at, chat(text, seed=at)) for at, text in enumerate(["refused", "one", "one more"])]
    engine = [
        (details(key, rendered(text), [len(text)]), received(key))
        for key, text in (("x", "one more"), ("y", "one"))
    ]
    found = load(log(*bodies, *engine[0], *engine[1]), suffix=".log")
    assert sorted((r.sampling.seed, r.logged_prompt) for r in found.requests) == [(1, [3]), (2, [8])]
    assert found.lines == {"failed_request": [1]}
    found = load(log(*bodies, engine[0][1], engine[1][1]), suffix=".log")
    assert (sorted(found.prompts), found.skipped) == ([["one"], ["one more"]], {"failed_request": 1})


def test_the_limit_that_vllm_started_with_shows_its_cuts(load):
    lines = [
        "non-default args: {'model': 'm', 'max_log_len': 5}",
        details("cmpl-a-0", "Once "),
        details("cmpl-b-0", "Once"),
    ]
    found = load(log(*lines), suffix=".log")
    assert ([request.rendered for request in found.requests], found.lines) == (["Once"], {"vllm_cut": [2]})


@pytest.mark.parametrize("limit", ["_MOST_IN_FLIGHT", "_MOST_HELD_CHARACTERS"])
def test_more_requests_than_are_held_at_once(load, chat, monkeypatch, limit):
    monkeypatch.setattr(f"eagle_train.traffic.formats.vllm.{limit}", 5 if "FLIGHT" in limit else 1000)
    lines = [line for at in range(50) for line in (body(at, chat(f"q{at}")), received(f"chatcmpl-{at}"))]
    found = load(log(*lines), suffix=".log")
    assert ([r.sampling.max_tokens for r in found.requests], found.skipped) == ([8] * 50, {})


def test_litellm_chains_responses_by_the_id_that_it_wraps(load):
    wrapped = "resp_" + base64.b64encode(b"litellm:model_id:None;response_id:resp_1").decode()
    answer = {"id": wrapped, "output": [{"type": "message", "role": "assistant", "content": "A"}]}
    first = {"call_type": "aresponses", "messages": "a", "response": answer}
    for name in (wrapped, "resp_1"):
        second = {
            "call_type": "aresponses",
            "messages": "b",
            "model_parameters": {"previous_response_id": name},
        }
        assert load([second, first]).prompts == [["a"], ["a", "A", "b"]]


def test_vllms_parameters_give_the_constraints_where_there_is_no_body(load):
    params = "SamplingParams(stop_token_ids=[2], bad_words=[], ignore_eos=True, min_tokens=0)"
    found = load(log(details("a", rendered("q")), f"Received request a: params: {params}"), suffix=".log")
    assert found.requests[0].constraints == {"ignore_eos": True}
