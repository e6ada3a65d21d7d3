"""A day of mixed requests goes to a real vLLM, and its log gives those requests back."""

import json
import re
import shutil
from types import SimpleNamespace

import httpx
import pytest
import torch

import eagle_train
from eagle_train.errors import InputError
from eagle_train.run.folder import StoredRun
from eagle_train.traffic.skips import REASONS
from tests.support import tiny, vllm
from tests.support.runs import codes, own_replies_of

pytestmark = vllm.needs_vllm
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"size": {"enum": ["S", "L"]}}, "required": ["size"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"size": "S"}'}}
LIMIT = 12


def chat(text, *more, **fields):
    return CHAT, {"messages": [{"role": "user", "content": text}, *more], "max_tokens": LIMIT, **fields}


def answered(text, **fields):
    return {"role": "assistant", "content": text, **fields}


FORCED = [
    chat("any tool", tools=TOOLS, tool_choice="required"),
    chat("this tool", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "stock"}}),
    chat("a schema", response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}),
    chat("a choice", structured_outputs={"choice": ["certainly", "never"]}),
]
DAY = [
    chat("greedy", temperature=0),
    chat("sampled", temperature=0.7, top_p=0.9, seed=5),
    chat("sampled by default", temperature=1, stream=True),
    chat("Où est 你好?", stop=["b", "7"]),
    chat("behind a gateway", headers={"X-Request-Id": "trace-7"}),
    chat("thinks", chat_template_kwargs={"thinking": True}),
    chat("with tools", tools=TOOLS),
    chat(
        "with tools",
        answered(None, tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "c1", "content": "3 left"},
        tools=TOOLS,
    ),
    chat("no tool now", tools=TOOLS, tool_choice="none"),
    chat("a prefill", answered('{"fruits": ['), continue_final_message=True, add_generation_prompt=False),
    chat("say more", answered("One.")),
    *FORCED,
    ("/v1/completions", {"prompt": "Once upon", "max_tokens": LIMIT}),
    ("/v1/completions", {"prompt": "No first token", "max_tokens": LIMIT, "add_special_tokens": False}),
    ("/v1/completions", {"prompt": ["first of two", "second of two"], "max_tokens": LIMIT}),
    ("/v1/completions", {"prompt": [40, 41, 42], "max_tokens": LIMIT, "temperature": 0.5}),
    ("/v1/responses", {"input": "a response", "instructions": "Be brief.", "max_output_tokens": LIMIT}),
    (
        "/v1/responses",
        {
            "input": [{"role": "user", "content": "a response with tools"}],
            "tools": [{"type": "function", **TOOLS[0]["function"], "strict": False}],
            "max_output_tokens": LIMIT,
        },
    ),
    ("/v1/messages", chat("Anthropic's way", system="Be kind.")[1]),
]
OTHERS = [
    ("/tokenize", {"prompt": "only counted"}),
    ("/tokenize", {"messages": [{"role": "user", "content": "only counted"}]}),
    ("/detokenize", {"tokens": [40, 41]}),
    chat("refuse"),
]


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    """Its tokenizer puts a token first, as Llama's does, which a template does not get twice."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("logged") / "tiny")
    tiny.save_tokenizer(folder, adds_first=True)
    return folder


@pytest.fixture(scope="module")
def day(model, tmp_path_factory):
    """The server logs as our advice for this release says."""
    folder = tmp_path_factory.mktemp("day")
    flag, name, value = re.search(r"(--\S+) and (\w+)=(\w+)", REASONS["vllm_no_text"][1]).groups()
    settings = vllm.SETTINGS | {
        "server.extra_args": [flag, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
        "server.env": vllm.SETTINGS["server.env"] | {name: value},
    }
    line = eagle_train.plan(target=model, settings=settings)["extraction_command"]
    line = line.replace("/dev/shm/eagle-train-states", str(folder / "states"))
    with (
        vllm.started(folder, line) as (url,),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        replies = {}
        for path, body in [*OTHERS, *DAY]:
            ids = {"return_token_ids": True} if "completions" in path and "stream" not in body else {}
            sent = (
                {key: value for key, value in body.items() if key != "headers"} | ids | {"model": str(model)}
            )
            answer = client.post(path, json=sent, headers=body.get("headers"))
            assert answer.is_success != (body == OTHERS[-1][1]), answer.text
            for choice in (
                answer.json()["choices"] if answer.is_success and ids and not body.get("temperature") else ()
            ):
                replies[tuple(choice.get("prompt_token_ids") or answer.json()["prompt_token_ids"])] = choice[
                    "token_ids"
                ]
        text = next(folder.glob("*.log")).read_text()
        (folder / "day").write_text(text)
        logged = re.findall(
            r"Request (?!tokenize)\S+ details: .*prompt_token_ids: (\[.*\]), prompt_embeds", text
        )
        prompts = sorted(map(json.loads, logged))
        assert len(prompts) == len(DAY) + 1
        yield SimpleNamespace(url=url, log=folder / "day", prompts=prompts, replies=replies)


def regenerated(run):
    return {tuple(row["prompt"]): row for row in own_replies_of(run)}


def test_the_log_gives_exactly_the_requests_with_the_ids_that_were_served(day, model, tmp_path):
    found = eagle_train.ingest(day.log, out=tmp_path / "rows.jsonl")
    assert (found["requests"], found["skipped"]) == (len(day.prompts), {"not_chat": 3, "failed_request": 1})
    assert found["requests_with"] == {
        "tools": 6,
        "thinking": 1,
        "sampling": 3,
        "constraints": 4,
        "token_counts": 23,
    }

    data = eagle_train.regenerate(target=model, traffic=tmp_path / "rows.jsonl", out=tmp_path / "run")["data"]
    made = regenerated(tmp_path / "run")
    assert sorted(map(list, made)) == day.prompts
    assert (data["prompt_check"]["agreed"], data["prompt_check"]["share"]) == (23, 1)
    # In this process no grammar is applied. Every other greedy reply is the served one.
    differing = [made[prompt] for prompt, reply in day.replies.items() if made[prompt]["reply"] != reply]
    assert data["unconstrained"] == len(differing) == len(FORCED)
    assert all(row["unconstrained"] for row in differing)


def test_a_server_replays_forced_calls_and_formats_and_gives_their_true_states(day, model, tmp_path):
    data = eagle_train.capture(target=model, traffic=day.log, server=day.url, out=tmp_path / "run")["data"]
    made = regenerated(tmp_path / "run")
    assert sorted(map(list, made)) == day.prompts
    assert {prompt: made[prompt]["reply"] for prompt in day.replies} == day.replies
    assert (data["unconstrained"], data["prompt_check"]["share"]) == (0, 1)
    store, loaded = StoredRun(tmp_path / "run").store, tiny.load(model)
    for row in made.values():
        logits = tiny.plain_states(loaded, (row["prompt"] + row["reply"])[:-1], [2])[2][
            len(row["prompt"]) - 1 :
        ]
        torch.testing.assert_close(store.read(row["key"]).log_norm, logits.logsumexp(-1), rtol=0, atol=1e-2)


def without(day, pattern, folder):
    kept = (line for line in day.log.read_text().splitlines(True) if not re.search(pattern, line))
    (folder / "part.log").write_text("".join(kept))
    return folder / "part.log"


def test_the_lines_of_releases_that_log_no_body_give_the_same_replies(day, model, tmp_path):
    log = without(day, "JSON body: |No first token|cmpl-\\S+ details: prompt: None", tmp_path)
    eagle_train.regenerate(target=model, traffic=log, server=day.url, out=tmp_path / "run")
    made = regenerated(tmp_path / "run")
    assert len(made) == len(day.prompts) - 2 and all(list(prompt) in day.prompts for prompt in made)
    assert all(made[prompt]["reply"] == reply for prompt, reply in day.replies.items() if prompt in made)


@pytest.mark.parametrize("missing", [" DEBUG ", "request_logger"])
def test_a_log_without_text_gets_that_advice(day, tmp_path, missing):
    with pytest.raises(InputError, match="VLLM_LOGGING_LEVEL=DEBUG"):
        eagle_train.ingest(without(day, missing, tmp_path), out=tmp_path / "rows.jsonl")


def test_another_template_is_caught_by_the_logged_ids(day, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("<|start|>s Be good.<|end|>" + tiny.TEMPLATE)
    planned = eagle_train.plan(target=other, traffic=day.log)
    assert "template_mismatch" in codes(planned)
    assert (planned["prompt_check"]["agreed"], planned["prompt_check"]["median_surplus"]) == (5, -12)
