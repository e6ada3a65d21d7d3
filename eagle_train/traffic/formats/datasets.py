"""The shapes of public data sets: ShareGPT, Alpaca, and prompt/completion."""

import json
from typing import Any

from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.calls import CallReader, endpoint, is_completions
from eagle_train.traffic.messages import ROLES
from eagle_train.traffic.parts import text_of
from eagle_train.traffic.rendered import is_rendered
from eagle_train.traffic.values import first, identifier, nested, nested_or_text, with_field_names


class _Dataset(CallReader):
    def emit_body(
        self, row: Row, place: Place, response: Any = None, raw: bool = False, **request: Any
    ) -> None:
        body = {**row, "input": None, "prompt": None, "instructions": None, **request}
        self.emit_call(body, response, place, raw=raw, row_id=identifier(row.get("id")))


class ShareGPT(_Dataset):
    name = "sharegpt"
    signatures = ({"conversations"},)

    def claims(self, fields: frozenset[str]) -> bool:
        return super().claims(fields) or (
            "conversation" in fields and fields.isdisjoint(("input", "role", "prompt"))
        )

    def read(self, row: Row, place: Place) -> None:
        messages: list[JsonObject] = []
        for turn in map(with_field_names, nested(first(row, "conversations", "conversation")) or ()):
            speaker = (turn.get("from") or turn["role"]).strip().lower()
            value = turn.get("value", turn.get("content"))
            previous = messages[-1] if messages else {}
            if speaker in ("function_call", "tool_call"):
                calls = nested(value)
                if previous.get("role") != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).extend(
                    calls if isinstance(calls, list) else [calls]
                )
            elif ROLES.get(speaker) == "tool":
                results = nested_or_text(value)
                if not (
                    isinstance(results, list) and len(results) == len(previous.get("tool_calls") or ()) > 1
                ):
                    results = [value]
                for result in results:
                    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
                    messages.append({**turn, "role": "tool", "content": text})
            else:
                role = speaker if speaker == "developer" else ROLES.get(speaker)
                # Some sets name the model that answered in place of a role.
                role = role or ("assistant" if previous.get("role") == "user" else speaker)
                messages.append({**turn, "role": role, "content": value})
        self.emit_body(row, place, messages=messages)


class Alpaca(_Dataset):
    name = "alpaca"
    signatures = ({"instruction"},)

    def read(self, row: Row, place: Place) -> None:
        messages = []
        for question, answer in nested(row.get("history")) or ():
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        parts = text_of(row["instruction"]), text_of(first(row, "input", "context"))
        messages.append({"role": "user", "content": "\n".join(part for part in parts if part.strip())})
        self.emit_body(row, place, first(row, "output", "response"), messages=messages)


class PromptCompletion(_Dataset):
    name = "prompt-completion"
    signatures = ({"prompt"}, {"text"}, {"question"})

    def read(self, row: Row, place: Place) -> None:
        prompt = first(row, "prompt", "question", "text")
        reply = first(row, "completion", "response", "output", "answer")
        reply = row if "choices" in row and row.get("object") == "text_completion" else reply
        turns = nested_or_text(prompt)
        # A bare Completions request has a limit and no reply. A table's cells are text, and are a data set's.
        path, is_body = endpoint(row), reply is None and type(row.get("max_tokens")) is int
        if (path or is_body) and is_completions(path, row):
            self.emit_body(row, place, reply, raw=True, prompt=prompt)
        elif isinstance(turns, list) and turns and isinstance(turns[0], dict) and "role" in turns[0]:
            self.emit_body(row, place, reply, messages=turns)
        elif (context := first(row, "input", "context")) and not is_rendered(text_of(prompt)):
            self.emit_body(row, place, reply, prompt=text_of([prompt, context]))
        else:
            self.emit_body(row, place, reply, prompt=prompt)
