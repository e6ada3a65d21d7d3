"""Open traffic: read OpenAI chat JSONL, select conversations and split them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.files import digest
from eagle_train.progress import log
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.records import Message, Request, Sampling, Split


@dataclass
class Traffic:
    summary: dict[str, Any]
    _requests: list[Request]

    def requests(self) -> Iterator[Request]:
        return iter(self._requests)


def _message(raw: Any) -> Message:
    content = raw.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    message = {"role": "system" if raw["role"] == "developer" else raw["role"], "content": text}
    for call in raw.get("tool_calls") or []:
        function = {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        message.setdefault("tool_calls", []).append(
            {"id": call["id"], "type": "function", "function": function}
        )
    if raw.get("tool_call_id"):
        message["tool_call_id"] = raw["tool_call_id"]
    return message


@contextmanager
def open_traffic(paths: Sequence[str], settings: TrafficSettings, *, hold_out: bool) -> Iterator[Traffic]:
    found: dict[str, tuple[str, list[Message], dict[str, Any]]] = {}
    skipped: Counter[str] = Counter()
    for path in paths:
        if not Path(path).is_file():
            raise InputError(f"{path} does not exist", "Check the path.")
        for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
            try:
                row = json.loads(line)
                messages = [_message(raw) for raw in row["messages"]]
                found.setdefault(digest(messages), (path, messages, row))
            except (ValueError, TypeError, KeyError, AttributeError):
                skipped["malformed"] += 1
                log.warning("Skipped %s:%d: malformed", path, number)
    chosen = sorted(found)[: settings.limit]
    if len(chosen) < (3 if hold_out else 1):
        raise InputError(f"Too few usable conversations in {', '.join(paths)}", "Add traffic.")
    held = min(max(1, round(len(chosen) * settings.held_out_share)), settings.held_out_cap) * hold_out
    requests: dict[str, Request] = {}
    for rank, name in enumerate(chosen):
        path, messages, row = found[name]
        split: Split = "test" if rank < held else "validation" if rank < 2 * held else "train"
        sampling = Sampling(**{f.name: row.get(f.name) for f in fields(Sampling) if f.name != "stop"})
        for end in range(1, len(messages) + 1):
            if messages[end - 1]["role"] in ("user", "tool") and (
                end == len(messages) or messages[end]["role"] == "assistant"
            ):
                key = digest([messages[:end], row.get("tools"), sampling.given()])
                request = Request(
                    key, name, messages[:end], row.get("tools"), {}, sampling, None, None, path, split
                )
                requests.setdefault(key, request)
    summary = {"conversations": len(chosen), "requests": len(requests), "skipped": dict(skipped)}
    yield Traffic(summary, list(requests.values()))
