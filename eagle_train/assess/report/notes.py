"""What a report needs of each sample, noted as it passes, so that no prompt is kept."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from eagle_train.assess.report.ngram import ngram_rounds
from eagle_train.records import Features
from eagle_train.run.index import IndexedRequest
from eagle_train.training.scoring import Scored


@dataclass(frozen=True)
class ScoredReply:
    scored: Scored
    request: IndexedRequest
    tokens: Sequence[int]
    """Of the reply alone."""
    ngram_rounds: Sequence[int]


class Notes:
    def __init__(self) -> None:
        self._noted: dict[str, tuple[Sequence[int], Sequence[int]]] = {}

    def watch(self, samples: Iterable[Features], k: int) -> Iterator[Features]:
        for sample in samples:
            reply = sample.tokens[sample.prompt_length :].tolist()
            rounds = ngram_rounds(sample.tokens.numpy(), sample.prompt_length, k)
            self._noted[sample.key] = array("i", reply), array("H", rounds)
            yield sample

    def replies(self, scores: Iterable[Scored], find: Callable[[str], IndexedRequest]) -> list[ScoredReply]:
        return [ScoredReply(each, find(each.key), *self._noted[each.key]) for each in scores]
