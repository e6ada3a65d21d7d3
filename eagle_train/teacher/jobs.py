"""Turn a request into token ids and settled sampling values, for either teacher."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from eagle_train.files import digest
from eagle_train.recipe.model import GenerateSettings
from eagle_train.records import Message, Request, Sample, Sampling, Skip
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tokenizer import TemplateError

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

    def encode(self, text: str) -> list[int]: ...


@dataclass(frozen=True)
class Job:
    key: str
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int


def settled(request: Request, settings: GenerateSettings, target: TargetSpec) -> Sampling:
    """The request's own settings, else the recipe's, else the server's."""
    return request.sampling.over(settings.sampling().over(target.sampling))


@dataclass(frozen=True)
class JobMaker:
    renderer: Renderer
    settings: GenerateSettings
    target: TargetSpec
    context: int

    def plan(self, request: Request) -> Job | Sample | Skip:
        """A Sample where the logged reply is kept."""
        switches = self.settings.chat_template_kwargs | request.template_kwargs
        try:
            prompt = self._prompt(request, switches)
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
        return Job(request.key, prompt, replace(sampling, max_tokens=None, seed=None), limit, seed % 2**63)

    def _prompt(self, request: Request, switches: dict[str, Any]) -> list[int]:
        if request.rendered is None:
            return self.renderer.chat(request.messages, request.tools, switches)
        return (
            self.renderer.encode(request.rendered) if isinstance(request.rendered, str) else request.rendered
        )

    def _logged(
        self, request: Request, message: Message, prompt: list[int], switches: dict[str, Any]
    ) -> Sample | Skip:
        if request.rendered is not None:
            reply = self.renderer.encode(message["content"])
        else:
            whole = self.renderer.chat([*request.messages, message], request.tools, switches, prompt=False)
            reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else []
        if not reply:
            return Skip(request.key, "the template does not render the logged reply after its prompt")
        end = next((at + 1 for at, token in enumerate(reply) if token in self.renderer.stop_ids), len(reply))
        limit = min(self.settings.max_tokens, self.context - len(prompt))
        return Sample(request.key, prompt, reply[: min(end, limit)], cut=end > limit)
