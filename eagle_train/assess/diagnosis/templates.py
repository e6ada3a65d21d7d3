"""Whether prompts are rendered as the target, and the head, expect. No finding quotes a prompt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from eagle_train.records import Finding, Message, Request, common_prefix
from eagle_train.target.tokenizer import TemplateError
from eagle_train.teacher.jobs import Renderer
from eagle_train.teacher.served.http import Fault
from eagle_train.traffic.rendered import is_rendered

ASK: list[Message] = [{"role": "user", "content": "Hello"}]
ANSWERED: list[Message] = [*ASK, {"role": "assistant", "content": "Hi"}]
THINKING = "enable_thinking", "thinking"
RETRAIN = "Or train on prompts as they are served: `eagle-train distill --init HEAD --server URL`."


def _ids(renderer: Renderer, request: Request) -> list[int] | None:
    with suppress(TemplateError, Fault):
        return renderer.chat(request.messages, request.tools, request.template_kwargs)
    return None


def compare(
    used: Renderer, other: Renderer, requests: Sequence[Request], names: str, fix: str
) -> Iterator[Finding]:
    chats = [request for request in requests if request.rendered is None]
    pairs = ((_ids(used, request), _ids(other, request)) for request in chats)
    if at := [common_prefix(torch.tensor(a), torch.tensor(b)) for a, b in pairs if a and b and a != b]:
        message = (
            f"{names} give different ids for {len(at)} of {len(chats)} prompts, first at token {min(at):,}."
        )
        yield Finding("template_mismatch", "error", message, f"{fix} {RETRAIN}")


def _is_plain(request: Request) -> bool:
    return "add_special_tokens" in request.template_kwargs and not is_rendered(str(request.rendered))


def check_turns(renderer: Renderer, requests: Sequence[Request]) -> Iterator[Finding]:
    """That the template ends a reply as the target does, and that logged prompts end as the template's do."""
    with suppress(TemplateError, Fault):
        prompt = renderer.chat(ASK, None, {})
        turns = renderer.chat(ANSWERED, None, {}, prompt=False), renderer.chat([*ANSWERED, *ASK], None, {})
        bare = renderer.chat(ASK, None, {}, prompt=False)
        if renderer.stop_ids and all(renderer.stop_ids.isdisjoint(ids[len(bare) :]) for ids in turns):
            message = (
                "The chat template does not end the assistant's turn with any of the target's stop tokens."
            )
            yield Finding(
                "template_mismatch", "error", message, "It is another model's template: use the target's own."
            )
        # A Completions prompt need not be a chat at all.
        logged = [r.rendered for r in requests if r.rendered is not None and not _is_plain(r)]
        # Switches change what follows the role's first tokens.
        opening = prompt[common_prefix(torch.tensor(prompt), torch.tensor(bare)) :][:1]
        tails = ((renderer.encode(text[-400:]) if isinstance(text, str) else text)[-32:] for text in logged)
        if opening and logged and not any(opening[0] in tail for tail in tails):
            message = f"None of {len(logged)} logged prompts opens the assistant's turn as the target's template does."
            yield Finding(
                "template_mismatch", "warning", message, f"Have clients use the target's template. {RETRAIN}"
            )


def with_other_thinking(renderer: Renderer, requests: Sequence[Request]) -> list[Request]:
    """Those of the requests whose prompt the thinking switch changes, with it turned the other way."""
    flipped = []
    for request in (request for request in requests if request.rendered is None):
        switched = (request.template_kwargs | dict.fromkeys(THINKING, value) for value in (True, False))
        now, others = _ids(renderer, request), (replace(request, template_kwargs=each) for each in switched)
        flipped += [other for other in others if _ids(renderer, other) not in (None, now)][:1]
    return flipped
