"""Responses chains, batches, public data sets, rendered prompts and home-made logs."""

import json

import pytest

from eagle_train.errors import InputError
from eagle_train.records import Sampling


def test_responses_chains_are_joined_in_any_order_without_inherited_instructions(load):
    def exchange(own, text, **fields):
        output = [
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": text.upper()}],
            }
        ]
        return {"request": {"input": text, **fields}, "response": {"id": own, "output": output}}

    rows = [
        exchange("3", "c", previous_response_id="2"),
        exchange("9", "lost", previous_response_id="8"),
        exchange("2", "b", previous_response_id="1"),
        exchange("1", "a", instructions="Rules"),
        exchange("4", "x", conversation="conv"),
        exchange("5", "y", conversation={"id": "conv"}),
    ]
    found = load(rows)
    assert sorted(found.prompts) == [
        ["Rules", "a"],
        ["a", "A", "b"],
        ["a", "A", "b", "B", "c"],
        ["x"],
        ["x", "X", "y"],
    ]
    assert len({request.conversation for request in found.requests}) == 2
    assert found.lines == {"missing_history": [2]}


def test_batch_results_join_by_id(load, chat):
    def result(key, text):
        body = {"choices": [{"message": {"role": "assistant", "content": text}}]}
        return {"custom_id": key, "response": text and {"status_code": 200, "body": body}, "error": None}

    requests = [
        {"custom_id": key, "url": "/v1/chat/completions", "body": chat(text)}
        for key, text in ("aa", "bb", "cc", "dd", "de")
    ]
    requests.append({"custom_id": "v", "url": "/v1/embeddings", "body": {"input": "v"}})
    results = [result("b", "B"), result("c", None), result("a", "A"), result("d", "whose?"), result("z", "Z")]
    found = load(results, requests)
    assert found.texts == [["a", "A"], ["b", "B"], ["c"], ["d"], ["e"]]
    assert found.lines == {"not_chat": [6], "missing_request": [5]}
    with pytest.raises(InputError, match="input file"):
        load(results)


def test_sharegpt_and_alpaca(load):
    turns = [
        ("Human", "Stock?"),
        (
            "function_call",
            '[{"name": "stock", "arguments": {"sku": "A"}}, {"name": "stock", "arguments": {}}]',
        ),
        ("observation", '["1", {"left": 2}]'),
        ("gpt", "Some."),
        ("human", "Thanks"),
        ("vicuna-13b", "Welcome."),
    ]
    rows = [
        {"conversations": [{"from": who, "value": text} for who, text in turns], "system": "Rules"},
        {"instruction": "Sum", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]},
    ]
    found = load(rows)
    assert found.texts == [
        ["Rules", "Stock?", None, "1", '{"left": 2}', "Some.", "Thanks", "Welcome."],
        ["Hi", "Hello", "Sum\n1 2", "3"],
    ]
    messages = found.rows[0]["messages"]
    assert [call["id"] for call in messages[2]["tool_calls"]] == [m["tool_call_id"] for m in messages[3:5]]


@pytest.mark.parametrize(
    ("opening", "user", "turn"),
    [
        ("", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>\n"),
        (
            "<|begin_of_text|>",
            "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            "{}<|eot_id|>",
        ),
        ("<bos>", "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n", "{}<end_of_turn>\n"),
        ("<s>", "[INST]{}[/INST]", "{}</s>"),
        ("<｜begin▁of▁sentence｜>", "<｜User｜>{}<｜Assistant｜>", "{}<｜end▁of▁sentence｜>"),
    ],
)
def test_rendered_prompts_fold_and_are_replayed_as_logged(load, opening, user, turn):
    first = opening + user.format("q1")
    second = first + turn.format("a1") + user.format("q2")
    for rows in (
        [{"prompt": second, "completion": "a2"}, {"prompt": first, "completion": "a1"}],
        [{"text": second + turn.format("a2")}],
    ):
        found = load(rows)
        assert [(request.rendered, request.messages) for request in found.requests] == [
            (first, []),
            (second, []),
        ]
        assert found.texts == [["q1", "a1", "q2", "a2"]]


def test_a_prompt_is_templated_exactly_once(load):
    question, unknown = "What does <|im_start|>user\n mean?", "<|A|>Hi<|B|>"
    prompts = [question, "<|im_start|>user\nHi<|im_end|>\n", unknown, [5, 6]]
    found = load([{"prompt": prompt} for prompt in prompts])
    assert found.prompts == [[question], ["Hi"], [], []]
    assert [request.rendered for request in found.requests] == [None, None, unknown, [5, 6]]


def test_a_field_mapping_reads_home_made_rows_beside_others(load, chat):
    turns = [{"by": "customer", "said": {"text": "q1"}}, {"by": "agent", "said": {"text": "a1"}}]
    row = {
        "Call": json.dumps({"turns": turns, "opts": {"temperature": 0}}),
        "ask": "q2",
        "out": ["a2"],
        "ticket": 41,
    }
    fields = {
        "messages": "call.turns",
        "role": "by",
        "content": "said.text",
        "prompt": "ask",
        "reply": "out.0",
    }
    found = load([row, chat("other")], fields=fields | {"session": "ticket", "parameters": "call.opts"})
    assert found.texts == [["q1", "a1", "q2", "a2"], ["other"]]
    assert (found.requests[0].conversation, found.requests[0].sampling) == ("41", Sampling(temperature=0))
    with pytest.raises(InputError, match=r"traffic\.fields"):
        load([row])


def test_a_table_of_messages_is_grouped_by_conversation(load):
    table = "Conversation ID,Role,Content\n1,user,a\n2,user,b\n1,assistant,A\n"
    assert load(table, suffix=".csv").texts == [["a", "A"], ["b"]]
