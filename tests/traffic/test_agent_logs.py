"""The histories that coding agents keep."""

import json


def line(uuid, parent, role, content, message_id=None, **fields):
    message = {"role": role, "content": content, "id": message_id}
    return {"uuid": uuid, "parentUuid": parent, "sessionId": "s", "type": role, "message": message, **fields}


def use(call):
    return [{"type": "tool_use", "id": call, "name": "ls", "input": {}}]


def result(call, content):
    return [{"type": "tool_result", "tool_use_id": call, "content": content}]


def test_claude_code_forks_sidechains_and_compaction(load):
    found = load(
        [
            {"type": "file-history-snapshot", "messageId": "1", "snapshot": {}},
            line("1", None, "user", "Look"),
            line("2", "1", "assistant", use("x"), "m"),
            line("3", "2", "user", result("x", "X")),
            line("4", "2", "assistant", use("y"), "m"),
            line("s1", None, "user", "Aside", isSidechain=True),
            line("5", "4", "user", result("y", "Y")),
            {"uuid": "6", "parentUuid": "3", "sessionId": "s", "type": "attachment"},
            line("7", "6", "assistant", "Done", "n"),
            line("8", "7", "user", "Summary", isCompactSummary=True),
            line("9", "8", "assistant", "Again", "o"),
        ]
    )
    assert sorted(found.texts) == [["Aside"], ["Look", None, "X", "Y", "Done"], ["Summary", "Again"]]
    assert (found.skipped, {request.conversation for request in found.requests}) == ({}, {"s"})


def test_claude_code_keeps_the_turns_before_a_screenshot(load):
    found = load(
        [
            line("1", None, "user", "Look"),
            line("2", "1", "assistant", use("x"), "m"),
            line("3", "2", "user", result("x", [{"type": "image", "source": {}}])),
            line("4", "3", "assistant", "A cat", "n"),
            line("5", "lost", "user", "And then?"),
        ]
    )
    assert (found.prompts, found.skipped) == ([["Look"]], {"images": 1, "missing_history": 1})


def test_codex_rollbacks_and_compaction(load):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    events = [
        ("session_meta", {"id": "s", "base_instructions": {"text": "Rules"}}),
        ("response_item", said("user", "q1")),
        ("event_msg", {"type": "user_message", "message": "q1"}),
        ("response_item", {"type": "reasoning", "summary": [], "encrypted_content": "AAAA"}),
        ("response_item", {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+x"}),
        ("response_item", {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"}),
        ("response_item", said("assistant", "a1")),
        ("response_item", said("user", "void")),
        ("response_item", said("assistant", "void")),
        ("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
        ("compacted", {"replacement_history": [said("user", "old"), said("assistant", "summary")]}),
        ("response_item", said("user", "q2")),
        ("response_item", said("assistant", "a2")),
    ]
    found = load([{"timestamp": "t", "type": kind, "payload": payload} for kind, payload in events])
    assert found.prompts == [["Rules", "q1"], ["Rules", "q1", "", "ok"], ["Rules", "old", "summary", "q2"]]
    assert found.requests[1].messages[2]["tool_calls"][0]["function"]["arguments"] == {"input": "+x"}
    assert found.summary["conversations"] == 1


def test_swe_agent_replays_each_exact_query_and_no_other(load, chat):
    demo = {"role": "user", "content": "demo", "is_demo": True}
    queries = [["task"], ["task", "a1", "o1"], ["task", "a1", "(elided)", "a2", "o2"]]
    row = {
        "trajectory": [{"query": [demo, *chat(*texts)["messages"]], "response": "r"} for texts in queries],
        "history": chat("task", "a1", "o1", "a2", "o2", "a3")["messages"],
        "replay_config": json.dumps({"agent": {"model": {"temperature": 0.0}}}),
    }
    found = load(json.dumps(row, indent=2), suffix=".traj")
    assert found.prompts == load(found.rows).prompts == queries
    assert (found.summary["conversations"], found.requests[0].sampling.temperature) == (1, 0)


def test_mini_swe_agent(load, chat):
    row = chat("task", "a1", trajectory_format="mini-swe-agent-1.1")
    row["messages"].append({"role": "exit", "content": ""})
    assert load([row]).texts == [["task", "a1"]]


def test_openhands_event_folders(load, tmp_path):
    def message(role, text):
        return {
            "kind": "MessageEvent",
            "llm_message": {"role": role, "content": [{"type": "text", "text": text}]},
        }

    def action(call):
        function = {"id": call, "name": "ls", "arguments": "{}"}
        return {"kind": "ActionEvent", "thought": [], "tool_call": function, "llm_response_id": "r"}

    events = [
        message("user", "task"),
        action("x"),
        action("y"),
        {
            "kind": "ObservationEvent",
            "tool_call_id": "x",
            "observation": {"content": [{"text": "X", "type": "text"}]},
        },
        {"kind": "AgentErrorEvent", "tool_call_id": "y", "error": "failed"},
        message("assistant", "a1"),
        {
            "kind": "Condensation",
            "forgotten_event_ids": ["1", "2", "3", "4"],
            "summary": "so far",
            "summary_offset": 1,
        },
        message("user", "more"),
    ]
    for session, its_events in (("one", events), ("two", [message("user", "other")])):
        (tmp_path / session / "events").mkdir(parents=True)
        state = {"id": session, "workspace": {}, "agent": {"llm": {"temperature": 0.1}}}
        (tmp_path / session / "base_state.json").write_text(json.dumps(state))
        for number, event in enumerate(its_events):
            text = json.dumps({"id": str(number), "source": "agent", **event})
            (tmp_path / session / f"events/event-{number:05}-x.json").write_text(text)
    found = load(tmp_path)
    assert found.prompts == [
        ["task"],
        ["task", "", "X", "failed"],
        ["task", "so far", "a1", "more"],
        ["other"],
    ]
    assert [request.conversation for request in found.requests] == ["one", "one", "one", "two"]
    assert (found.skipped, found.requests[0].sampling.temperature) == ({}, 0.1)


def test_older_openhands_rows(load):
    calls = [{"id": call, "function": {"name": "ls", "arguments": "{}"}} for call in "xy"]
    response = {
        "id": "r",
        "choices": [{"message": {"role": "assistant", "content": "Look", "tool_calls": calls}}],
    }
    rows = [{"id": 0, "source": "user", "action": "message", "args": {"content": "task"}}]
    for call in "xy":
        common = {
            "id": 1,
            "source": "agent",
            "tool_call_metadata": {"tool_call_id": call, "model_response": response},
        }
        rows += [
            common | {"action": "run", "args": {}},
            common | {"observation": "run", "content": call.upper()},
        ]
    assert load(json.dumps(rows), suffix=".json").texts == [["task", "Look", "X", "Y"]]
