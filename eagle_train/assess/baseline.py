"""Score the incumbent on a head's samples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from eagle_train.assess.figures import approximation_findings
from eagle_train.assess.replies import Replies
from eagle_train.assess.scorer import Scorer, Watch
from eagle_train.drafts.folder import read_head
from eagle_train.errors import EagleTrainError
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Features, Finding
from eagle_train.run.folder import StoredRun
from eagle_train.run.incumbent import Incumbent
from eagle_train.training.scoring import Scored, batches

NOT_STORED = (
    "The run has not stored the states that it reads. To ask the target for them, pass --incumbent {name}."
)
LEAST_COVERAGE = 0.9
"""Of the head's replies. On fewer, the incumbent counts as not scored."""


class Baseline:
    """Whatever keeps the incumbent from being scored goes into the verdict, and stops nothing."""

    def __init__(self, incumbent: Incumbent, vllm: Vllm) -> None:
        self.incumbent, self.vllm, self.obstacle = incumbent, vllm, incumbent.obstacle
        self.scores: list[Scored] = []
        self._scorer: Scorer | None = None

    def _score(self, replies: Replies, members: Sequence[Features], k: int) -> None:
        """Its weights are read only once there are states for them: an MTP layer can have tens of GB."""
        members = [each for each in members if set(self.incumbent.layers) <= set(each.layers)]
        if members and not (self._scorer or self.obstacle):
            try:
                stored = read_head(
                    self.incumbent.place or self.incumbent.name, replies.tensors, vllm=self.vllm
                )
                self._scorer = Scorer(stored, replies.tensors, replies.recipe.compute)
                replies.scorers.append(self._scorer)
            except EagleTrainError as error:
                self.obstacle = str(error)
        if self._scorer:
            self.scores += self._scorer.score(members, k)

    def beside(self, replies: Replies, other: Watch) -> Watch:
        """Scores the samples of `replies` as they pass on to `other`. Call `settle` after the last."""
        if not self.incumbent.spec:
            return other
        replies.add_layers(
            self.incumbent.layers, insist=bool(replies.recipe.eval.incumbent or replies.recipe.server.urls)
        )

        def watch(samples: Iterable[Features], k: int) -> Iterator[Features]:
            for members in batches(other(samples, k)):
                self._score(replies, members, k)
                yield from members

        return watch

    def settle(self, replies: Replies, expected: int) -> None:
        """`expected` is how many replies the head was scored on."""
        if self.incumbent.spec and len(self.scores) < LEAST_COVERAGE * expected:
            lacking = replies.lacks_layers or NOT_STORED.format(name=self.incumbent.name)
            self.obstacle, self.scores = self.obstacle or str(lacking), []
        self._scorer = None

    def score_stored(self, run: StoredRun, keys: Sequence[str], *, may_ask: bool) -> None:
        """On a run's samples. With `may_ask`, the target gives the states that the run lacks."""
        if not self.incumbent.spec:
            return
        with Replies(run.recipe, run.tensors, [], run) as replies:
            replies.layers = self.incumbent.layers
            usable = [key for key in keys if may_ask or run.stores_for(key, replies.layers)]
            try:
                for members in batches(replies.read(usable, ())):
                    self._score(replies, members, run.recipe.eval.k)
            except EagleTrainError as error:
                self.obstacle, self.scores = str(error), []
            self.settle(replies, len(keys))

    def rounds(self, k: int) -> dict[str, list[int]]:
        return {scored.key: scored.rounds[k] for scored in self.scores}

    def findings(self) -> list[Finding]:
        spec = self.incumbent.spec
        return approximation_findings(self.scores, spec, self.incumbent.title) if spec else []

    def as_json(self) -> dict[str, Any]:
        """`row` is its key in the report's comparison."""
        row, incumbent = "incumbent" if self.scores else None if self.obstacle else "old_head", self.incumbent
        return {
            "name": incumbent.name,
            "title": incumbent.title,
            "mark": incumbent.mark,
            "row": row,
            "obstacle": self.obstacle,
        }
