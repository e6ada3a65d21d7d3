"""Tell the server that has the head from one that has another draft.

vLLM's API does not name its draft. But a head fixes the rounds that a reply takes, so a server's count gives it away.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from eagle_train.assess.replies import Replies
from eagle_train.assess.scorer import Scorer
from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.records import Finding, Request, Sample, Skip
from eagle_train.teacher.served.speculation import Contestant
from eagle_train.training.scoring import total

ROUNDS_MAY_DIFFER = 0.03
"""In float32 the counts are equal. In bfloat16 the head's near-ties flip, and mostly cancel."""
TRIAL_REQUESTS = 32
NAME_IT = "Give the incumbent's server as --against URL."


@dataclass(frozen=True)
class Roles:
    head: Contestant
    incumbent: Contestant | None = None
    plain: Contestant | None = None
    named: bool = False
    """The user has said which is the incumbent's. Otherwise it is merely one with another draft."""
    findings: list[Finding] = field(default_factory=list)

    def as_json(self) -> dict[str, str]:
        roles = {"head": self.head, "incumbent": self.incumbent, "plain": self.plain}
        return {role: each.server.url for role, each in roles.items() if each}


def departure(counted: int, predicted: int) -> float:
    """Of a server's rounds from ours, as a share. One round is forgiven."""
    return max(abs(counted - predicted) - 1, 0) / max(predicted, 1)


def _trial(server: Contestant, scorer: Scorer, replies: Replies, requests: list[Request]) -> float | None:
    """None if the server works for others too, or the replies have no rounds."""
    answers: list[Sample | Skip] = []
    served = server.serve(requests, len(requests), answers.append)
    k, samples = len(served.counted.accepted), [each for each in answers if isinstance(each, Sample)]
    predicted = total(scorer.score(replies.capture(samples), k), k).rounds
    return departure(served.counted.rounds, predicted) if predicted and not served.foreign_tokens else None


def find_roles(
    scorer: Scorer, replies: Replies, requests: Callable[[], Iterable[Request]], against: str | None = None
) -> Roles | None:
    """None if no server can have the head. `against` is the URL of one that is known to have the incumbent."""
    servers = replies.teacher.contestants
    named = next((each for each in servers if each.server.url == against), None)
    plain = next((each for each in servers if not each.speculates), None)
    candidates = [each for each in servers if each.speculates and each is not named]
    if len(candidates) < 2:
        return Roles(candidates[0], named, plain, bool(against)) if candidates else None
    urls = " and ".join(each.server.url for each in candidates)
    if replies.no_states:
        raise InputError(f"{urls} all speculate, and without states they cannot be told apart", NAME_IT)
    log.info("Finding out which server has the head.")
    trial = list(islice(requests(), TRIAL_REQUESTS))
    departures = [_trial(each, scorer, replies, trial) for each in candidates]
    (least, head), *others = sorted(
        zip(departures, candidates, strict=True), key=lambda pair: (pair[0] is None, pair[0])
    )
    if least is None or (least > ROUNDS_MAY_DIFFER and None in departures):
        cause = (
            f"{urls} all speculate, and a busy server or one-token replies keep them from being told apart"
        )
        raise InputError(cause, NAME_IT)
    if least > ROUNDS_MAY_DIFFER:  # The full count will say so.
        return Roles(head, named, plain, bool(against))
    findings = []
    for found, other in others:
        if found is not None and found <= ROUNDS_MAY_DIFFER:
            message = f"The counts of {other.server.url} also fit this head, so that server is left out."
            findings.append(
                Finding("servers_alike", "warning", message, f"If it has another draft: {NAME_IT}")
            )
        elif named:
            message = f"{other.server.url} has another draft, and is left out: {named.server.url} is the incumbent's."
            findings.append(Finding("servers_alike", "info", message))
        else:
            named = other
    return Roles(head, named, plain, bool(against), findings)
