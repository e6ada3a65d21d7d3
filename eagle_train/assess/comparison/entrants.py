"""The drafts in a comparison. Each scores every batch of samples, at every k."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from eagle_train.assess.figures import acceptance_findings, approximation_findings
from eagle_train.assess.report.ngram import ngram_passes
from eagle_train.assess.scorer import EVERY_K_UP_TO, Scorer
from eagle_train.drafts.config import NGRAM
from eagle_train.drafts.folder import StoredHead, weight_findings
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Finding
from eagle_train.speed.load import Load
from eagle_train.target.tensors import TargetTensors
from eagle_train.training.scoring import Scored


class Entrant(ABC):
    def __init__(self, name: str, kind: str) -> None:
        self.name, self.kind = name, kind
        self.scores: dict[str, Scored] = {}

    @abstractmethod
    def take(self, members: Sequence[Features], k: int) -> None: ...

    @abstractmethod
    def cost(self, keys: Collection[str], load: Load, k: int) -> float:
        """Of its mean round in those replies, in passes of the target."""

    def findings(self, k: int) -> list[Finding]:
        return []


class HeadEntrant(Entrant):
    def __init__(self, name: str, stored: StoredHead, tensors: TargetTensors, recipe: Recipe) -> None:
        super().__init__(name, stored.config.spec.kind)
        self.scorer, self.config = Scorer(stored, tensors, recipe.compute, every_k=True), stored.config
        self._doubts = weight_findings(stored, tensors)

    def take(self, members: Sequence[Features], k: int) -> None:
        self.scores |= {scored.key: scored for scored in self.scorer.score(members, k)}

    def cost(self, keys: Collection[str], load: Load, k: int) -> float:
        return load.round_cost(self.config.spec, k)

    def findings(self, k: int) -> list[Finding]:
        scores = list(self.scores.values())
        measured = acceptance_findings(scores, k, self.config.trained_context)
        return self._doubts + measured + approximation_findings(scores, self.config.spec, "this draft")


class NgramEntrant(Entrant):
    """Its drafts cost nothing to make, and a pass for which nothing matched has none to verify."""

    def __init__(self) -> None:
        super().__init__(NGRAM, NGRAM)
        self._drafted: dict[str, dict[int, int]] = {}

    def take(self, members: Sequence[Features], k: int) -> None:
        for sample in members:
            ks = range(1, max(k, EVERY_K_UP_TO) + 1)
            passes = dict(zip(ks, ngram_passes(sample.tokens.numpy(), sample.prompt_length, ks), strict=True))
            rounds = {depth: accepted for depth, (accepted, _) in passes.items()}
            self.scores[sample.key] = Scored(
                sample.key, sample.prompt_length, rounds, [], reply_tokens=sample.reply_length
            )
            self._drafted[sample.key] = {depth: drafted for depth, (_, drafted) in passes.items()}

    def cost(self, keys: Collection[str], load: Load, k: int) -> float:
        drafted, rounds = (
            sum(self._drafted[key][k] for key in keys),
            sum(len(self.scores[key].rounds[k]) for key in keys),
        )
        return load.plain_seconds(1 + drafted / rounds) / load.plain_seconds()
