"""From the lines that vLLM logged for one request to its entry."""

import re
from dataclasses import dataclass
from functools import lru_cache

from eagle_train.records import Sampling
from eagle_train.traffic.bodies import from_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place
from eagle_train.traffic.rendered import from_rendered, is_cut
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import UNDECODABLE, literal, logged_object, parse, syntax_tree

_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_OUTPUT = re.compile(_STRING)
_PROMPT = re.compile(rf"prompt: (?:({_STRING}|None)(?:, )?)?")
_TOKEN_IDS = re.compile(r"prompt_token_ids: (\[[\d, ]+\])")
_PARAMETER = re.compile(rf"\b(\w+)=(-?\d[\d.e+-]*+|True|\[(?:{_STRING}|[, ])*+\])")
_SETTINGS = {*Sampling.__dataclass_fields__, "bad_words", "ignore_eos", "min_tokens"}
"""Not `stop_token_ids`, which vLLM fills in for some targets."""
_parsed = lru_cache(maxsize=1)(parse)
_STRUCTURE = re.compile(r"structured_outputs=(\w+\(.*\)), extra_args=")


def split_prompt(logged: str) -> tuple[str | None, str]:
    """The prompt's text, and the rest of the line. Older releases log it on the line of the parameters."""
    if not (match := _PROMPT.match(logged)):
        return None, logged
    if UNDECODABLE in logged or not match[1]:
        raise Unusable("not_utf8" if match[1] else "malformed")
    return literal(match[1]), logged[match.end() :]


def _sampling(params: str) -> JsonObject:
    """The first of each name: a schema or a pattern later in the line can hold any text."""
    found = dict(reversed(_PARAMETER.findall(params)))
    return {name: literal(found[name]) for name in found.keys() & _SETTINGS}


@dataclass
class Lines:
    place: Place
    body: str = ""
    details: str = ""
    params: str = ""
    output: str = ""
    id: str = ""
    """The engine's, once it has the request."""
    item: int = 0
    prompts: int = 1
    """Which of the body's prompts this is, and once it is parsed, how many it has."""

    def __len__(self) -> int:
        return len(self.body) + len(self.details) + len(self.params)

    def asked(self, reply: str | None = None) -> Entry:
        try:
            body: JsonObject = {**_parsed(self.body)}
        except Unusable as fault:
            raise Unusable("vllm_cut" if fault.reason == "malformed" else fault.reason) from None
        if body.get("previous_response_id"):
            raise Unusable("missing_history")
        if isinstance(prompts := body.get("prompt"), list) and type(prompts[0]) is not int:
            body["prompt"], self.prompts = prompts[self.item], len(prompts)
        # vLLM adds a first token even to a templated Responses prompt, and shows its tools with all their fields.
        for tool in body.get("tools") or ():
            if tool.get("type") == "function" and "function" not in tool:
                tool["function"] = {name: tool.pop(name) for name in list(tool) if name != "type"}
        defaults = {"add_generation_prompt": True, "add_special_tokens": "messages" not in body}
        return from_body(defaults | body, reply, raw=True)

    def entry(self, limit: int | None) -> Entry:
        """From the body where that gives the whole request, else from the prompt. `limit` is --max-log-len."""
        params = split_prompt(self.params)[1]
        if self.id.startswith(("tokenize-", "generative-")) or params.startswith(
            ("params: None", "params: Pool")
        ):
            raise Unusable("not_chat")
        match = _OUTPUT.match(self.output)
        reply = literal(match[0]) if match and UNDECODABLE not in match[0] else None
        if reply and (len(reply) == limit or reply.startswith("[tool_calls: ")):  # Calls are only summed up.
            reply = None
        text, rest = split_prompt(self.details or self.params)
        ids = parse(match[1]) if (match := _TOKEN_IDS.search(rest)) else None
        ids = None if ids and len(ids) == limit else ids
        try:
            if not self.body:
                raise Unusable("vllm_cut" if limit and self.details else "vllm_no_text")
            entry = self.asked(reply)
            entry.served = _sampling(params)
        except Unusable as fault:
            if fault.reason not in ("vllm_no_text", "vllm_cut", "missing_history") or not (text or ids):
                raise
            if text and (len(text) == limit or (not self.id.startswith("cmpl-") and is_cut(text))):
                raise Unusable("vllm_cut") from None
            settings = _sampling(params) | {"add_special_tokens": self.id.startswith(("cmpl-", "resp_"))}
            if match := _STRUCTURE.search(params):
                settings["structured_outputs"] = logged_object(syntax_tree(match[1]))
            entry = with_settings(from_rendered(text or ids or "", reply), settings)
        entry.seen = ids
        return entry
