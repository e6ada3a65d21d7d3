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


def test_an_agents_extra_body_may_be_an_object_or_its_json(load, chat):
    for extra in ({"top_k": 5}, '{"top_k": 5}'):
        info = {"config": {"model": {"model_kwargs": {"extra_body": extra}}}}
        (request,) = load([chat("task", trajectory_format="mini-swe-agent-1.1", info=info)]).requests
        assert request.sampling.top_k == 5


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


def test_claude_code_counts_each_turn_after_a_screenshot(load):
    rows = [line("0", None, "user", "Hi"), line("1", "0", "assistant", "Hello", "m1")]
    for at in range(2, 8):
        content = [{"type": "image"}] if at == 2 else "text"
        rows.append(line(str(at), str(at - 1), "assistant" if at % 2 else "user", content, f"m{at}"))
    found = load(rows)
    assert (found.prompts, found.lines) == ([["Hi"]], {"images": [3, 3, 3]})


def test_claude_code_lines_in_any_order_and_local_commands(load):
    command, output = (
        "<command-name>/model</command-name>",
        "<local-command-stdout>Set</local-command-stdout>",
    )
    texts = ["Plan it", "Planned", command, output, "Go on", "Done", "<bash-input>ls</bash-input>", output]
    rows = [
        line(str(at), str(at - 1) if at else None, "assistant" if at in (1, 5) else "user", text, f"m{at}")
        for at, text in enumerate(texts)
    ]
    rows.append(line("8", None, "user", "A summary that nothing follows", isCompactSummary=True))
    for order in (rows, rows[::-1], rows[:1] + rows[2::2] + rows[1::2]):
        found = load(order)
        assert (found.texts, found.prompts, found.skipped) == ([texts[:6]], [texts[:1], texts[:5]], {})


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def test_codex_without_envelopes(load):
    items = [
        {"id": "s", "timestamp": "t", "instructions": "Rules", "git": {}},
        {"record_type": "state"},
        said("user", "q1"),
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+x"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
        said("assistant", "a1"),
        said("user", "<user_shell_command>ls</user_shell_command>"),
    ]
    found = load(items)
    assert (found.texts, found.skipped) == ([["Rules", "q1", None, "ok", "a1"]], {})
    assert (found.summary["formats"], found.rows[0]["id"]) == ({"codex": 1}, "s")
    later = [{"type": "hologram"}, said("assistant", "a2"), said("user", "q3"), said("assistant", "a3")]
    found = load(items[:-1] + later)
    assert (len(found.requests), found.skipped) == (2, {"unsupported_content": 2})


def test_gemini_cli_lines_and_documents(load):
    answer = [{"functionResponse": {"id": "c", "name": "ls", "response": {"output": "a.txt"}}}]
    call = {"id": "c", "name": "ls", "args": {"path": "."}}
    header = {"sessionId": "s", "projectHash": "0"}
    messages = [
        {"id": "0", "type": "user", "content": "/help"},
        {"id": "1", "type": "user", "content": "Look"},
        {
            "id": "2",
            "type": "gemini",
            "content": "",
            "thoughts": [{"subject": "Hm"}],
            "toolCalls": [call | {"result": answer}],
        },
        {"id": "3", "type": "user", "content": answer},
        {"id": "4", "type": "error", "content": "Quota"},
        {"id": "5", "type": "gemini", "content": "One file."},
    ]
    lines = [
        header,
        *messages[:2],
        messages[2] | {"toolCalls": [call]},
        {"$set": {"summary": "x"}},
        *messages[2:],
    ]
    lines += [{"id": "6", "type": "user", "content": "Undone"}, {"$rewindTo": "6"}]
    for source in (lines, json.dumps(header | {"messages": messages}, indent=2)):
        found = load(source)
        assert (found.texts, found.skipped) == ([["Look", None, "a.txt", "One file."]], {})
        assert found.requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"path": "."}


def test_opencode_steps_and_compaction(load, chat):
    def message(role, *parts, **info):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        return {"info": {"role": role, **info}, "parts": parts}

    step = {"type": "step-start"}
    failed = {"type": "tool", "callID": "c", "tool": "ls", "state": {"input": {"a": 1}, "error": "Denied"}}
    messages = [
        message("user", "Look", {"type": "text", "text": "Not sent", "ignored": True}),
        message(
            "assistant", step, {"type": "reasoning", "text": "Hm"}, failed, step, "Sorry.", {"type": "patch"}
        ),
        message("user", {"type": "compaction"}),
        message("assistant", "So far", summary=True),
        message("user", "Go on"),
        message("assistant", "Done"),
        message("user", {"type": "file", "mime": "image/png"}),
    ]
    found = load([{"info": {"id": "s"}, "messages": messages}, chat("A chat row", info={"task": 1})])
    asked = "What did we do so far?"
    first = ["Look", "", "Denied", "Sorry.", asked]
    assert found.prompts == [first[:1], first[:3], first, [asked, "So far", "Go on"], ["A chat row"]]
    assert found.requests[1].messages[1]["reasoning_content"] == "Hm"
    assert found.skipped == {"images": 1}


def test_claude_code_shows_the_model_what_was_typed_meanwhile(load):
    queued = {"type": "queued_command", "prompt": "Call it baz"}
    rows = [
        line("1", None, "user", "Rename"),
        line("2", "1", "assistant", use("x"), "m"),
        line("3", "2", "user", result("x", "X")),
        {"uuid": "4", "parentUuid": "3", "sessionId": "s", "type": "attachment", "attachment": queued},
        line("5", "4", "assistant", "Done", "n"),
    ]
    assert load(rows).prompts == [["Rename"], ["Rename", "", "X", "Call it baz"]]


def test_gemini_cli_tells_a_command_from_a_prompt_by_the_answer(load):
    said = [("user", "/* c */ Explain"), ("gemini", "A comment"), ("user", [{"text": "/quit"}])]
    rows = [{"id": str(at), "type": kind, "content": content} for at, (kind, content) in enumerate(said)]
    assert load([{"sessionId": "s", "projectHash": "0"}, *rows]).texts == [["/* c */ Explain", "A comment"]]


def test_opencode_prunes_a_result_only_for_later_turns(load):
    state = {"input": {}, "output": "Long", "time": {"compacted": 5}}
    parts = [{"type": "tool", "callID": "c", "tool": "read", "state": state}, {"type": "step-start"}]
    said = [("user", 1, [], "Read"), ("assistant", 2, parts, "Done"), ("user", 9, [], "Next")]
    messages = [
        {"info": {"role": role, "time": {"created": time}}, "parts": [*more, {"type": "text", "text": text}]}
        for role, time, more, text in said
    ]
    later = ["Read", "", "[Old tool result content cleared]", "Done", "Next"]
    assert load([{"info": {"id": "s"}, "messages": messages}]).prompts == [
        ["Read"],
        ["Read", "", "Long"],
        later,
    ]
