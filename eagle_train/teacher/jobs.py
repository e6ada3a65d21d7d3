"""Turn a request into token ids and settled sampling values, for either teacher."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from eagle_train.files import digest
from eagle_train.recipe.model import GenerateSettings
from eagle_train.records import RENDERED_CONSTRAINTS, Message, Request, Sample, Sampling, Skip, constrains
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tokenizer import TemplateError
from eagle_train.teacher.chat_body import chat_body

TOO_LONG = "the prompt does not fit the context"


class Renderer(Protocol):
    @property
    def stop_ids(self) -> frozenset[int]: ...

    def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        switches: dict[str, Any],
        *,
        prompt: bool = True,
    ) -> list[int]: ...

    def encode(self, text: str, special: bool = False) -> list[int]: ...


@dataclass(frozen=True)
class Job:
    key: str
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int
    constraints: dict[str, Any] = field(default_factory=dict)
    """Those of the request that restrict the reply's tokens."""
    chat: dict[str, Any] | None = None
    """The request itself, where it forces a tool call: only the chat endpoint knows the target's form for one."""


def settled(request: Request, settings: GenerateSettings, target: TargetSpec) -> Sampling:
    """The request's own settings, else the recipe's, else the server's."""
    return request.sampling.over(settings.sampling().over(target.sampling))


def switches_of(request: Request, settings: GenerateSettings) -> dict[str, Any]:
    """All that a renderer needs beside the messages and tools. Some targets put these constraints in the prompt."""
    shown = {name: value for name, value in request.constraints.items() if name in RENDERED_CONSTRAINTS}
    return settings.chat_template_kwargs | request.template_kwargs | shown


def prompt_of(request: Request, renderer: Renderer, settings: GenerateSettings) -> list[int]:
    if request.rendered is None:
        return renderer.chat(request.messages, request.tools, switches_of(request, settings))
    if isinstance(request.rendered, list):
        return request.rendered
    return renderer.encode(request.rendered, "add_special_tokens" in request.template_kwargs)


@dataclass(frozen=True)
class JobMaker:
    renderer: Renderer
    settings: GenerateSettings
    target: TargetSpec
    context: int

    def plan(self, request: Request) -> Job | Sample | Skip:
        """A Sample where the logged reply is kept."""
        switches = switches_of(request, self.settings)
        try:
            prompt = prompt_of(request, self.renderer, self.settings)
            if not prompt or max(prompt) >= self.target.vocab_size or min(prompt) < 0:
                return Skip(request.key, "the prompt is empty, or has ids outside the target's vocabulary")
            if len(prompt) >= self.context:
                return Skip(request.key, TOO_LONG)
            if request.logged_reply is not None:
                return self._logged(request, request.logged_reply, prompt, switches)
        except TemplateError:
            return Skip(request.key, "the chat template refuses the conversation")
        sampling = settled(request, self.settings, self.target)
        wanted = sampling.max_tokens or self.settings.max_tokens
        seed = (
            sampling.seed
            if sampling.seed is not None
            else int(digest([self.settings.seed, request.key])[:8], 16)
        )
        limit = min(wanted, self.settings.max_tokens, self.context - len(prompt))
        constraints = dict(filter(constrains, request.constraints.items()))
        forces_call = "tool_choice" in constraints
        chat = chat_body(self.target, request.messages, request.tools, switches) if forces_call else None
        sampling = replace(sampling, max_tokens=None, seed=None)
        return Job(request.key, prompt, sampling, limit, seed % 2**63, constraints, chat)

    def _logged(
        self, request: Request, message: Message, prompt: list[int], switches: dict[str, Any]
    ) -> Sample | Skip:
        if request.rendered is not None or switches.get("continue_final_message"):
            reply = self.renderer.encode(message["content"])
        else:
            whole = self.renderer.chat([*request.messages, message], request.tools, switches, prompt=False)
            reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else []
        if not reply:
            return Skip(request.key, "the template does not render the logged reply after its prompt")
        end = next((at + 1 for at, token in enumerate(reply) if token in self.renderer.stop_ids), len(reply))
        limit = min(self.settings.max_tokens, self.context - len(prompt))
        return Sample(request.key, prompt, reply[: min(end, limit)], cut=end > limit)
