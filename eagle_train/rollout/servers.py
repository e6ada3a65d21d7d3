"""Check every server, and then change one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from eagle_train.assess.diagnosis.investigate import reference_prompts
from eagle_train.assess.diagnosis.signatures import DEAD_LENGTH
from eagle_train.engines.command_lines import restart_command
from eagle_train.errors import EagleTrainError, InputError
from eagle_train.progress import log, waiting
from eagle_train.recipe.model import DeploySettings, Recipe
from eagle_train.records import Finding
from eagle_train.rollout.confirm import Trial
from eagle_train.rollout.door import Door
from eagle_train.rollout.parcel import Parcel, served_config
from eagle_train.teacher.served.counters import read_counters
from eagle_train.teacher.served.http import Fault, base_url


@contextmanager
def doors_of(urls: Sequence[str]) -> Iterator[list[Door]]:
    """One for each server, however many of the URLs lead to it."""
    with ExitStack() as stack:
        doors = [stack.enter_context(closing(Door(url))) for url in dict.fromkeys(map(base_url, urls))]
        for door in doors:
            door.look()
        yield list({door.state.get("instance", door.url): door for door in doors}.values())


def in_served_shape(settings: Recipe, doors: Sequence[Door]) -> Recipe:
    """For a refresh: its head keeps the size of the servers' draft vocabulary, unless it was told otherwise."""
    if not settings.head.grow_vocab and not settings.refresh.draft_vocab_size:
        for door in doors:
            with suppress(InputError, KeyError):  # Such a server needs a restart anyway.
                return settings.changed(
                    refresh={"draft_vocab_size": served_config(door.state).spec.draft_vocab_size}
                )
    return settings


def _restart_line(door: Door, parcel: Parcel) -> str:
    if door.state:
        return restart_command(door.state["arguments"], parcel.place, parcel.spec, door.state["k"])
    model, counters = "MODEL", read_counters(door)
    with suppress(Fault, LookupError, TypeError):
        model = str(door.json("/v1/models")["data"][0]["root"])
    k = len(counters.acceptance.accepted) if counters else 3
    return restart_command(["serve", model], parcel.place, parcel.spec, k)


@dataclass
class Rollout:
    parcel: Parcel
    settings: DeploySettings
    findings: list[Finding] = field(default_factory=list)

    def _flush(self, door: Door) -> None:
        """The cache holds the other head's keys and values, and a system prompt's would stay there for good."""
        if self.settings.flush_cache and not door.ask("flush").get("flushed"):
            message = f"{door.url} kept its prefix cache, so cached prompts may draft worse for a while."
            self.findings.append(Finding("stale_cache", "warning", message))

    def _put_back(self, door: Door) -> None:
        door.ask("discard")
        door.ask("restore")
        self._flush(door)

    def _tried(self, door: Door, row: dict[str, Any]) -> str | None:
        """What is wrong with the head there."""
        settings = self.settings
        with waiting(f"the head to be sent to {door.url}"):
            upload = door.send(self.parcel.files)
        with waiting(f"{door.url} to count the old head's drafts"):
            trial = Trial.begun(
                door,
                settings.interval,
                list(filter(None, (settings.prompt or "").splitlines())) or reference_prompts(),
            )
        row["before"] = trial.before.figures()
        with waiting(f"{door.url} to load the head, and to count its drafts"):
            door.ask("swap", upload=upload, digest=self.parcel.digest)
            self._flush(door)
            after, row["probed"] = trial.after()
        row["after"] = after.figures()
        if max(trial.before.length, after.length) < DEAD_LENGTH:
            message = f"On {door.url} neither head's drafts were accepted, so the counters confirm nothing."
            self.findings.append(
                Finding("not_run", "warning", message, "Set deploy.prompt to some like your traffic.")
            )
        return trial.fault(after, row["probed"], settings.may_lose)

    def _change(self, door: Door, row: dict[str, Any]) -> None:
        if door.state["on_trial"]:
            log.warning(
                "An earlier deployment to %s was stopped before it was confirmed, and is undone.", door.url
            )
            self._put_back(door)
            door.look()
        if door.state["digest"] == self.parcel.digest:
            row["status"] = "already served"
            return
        self.findings += self.parcel.findings(door.url, door.state)
        fix = "Check the head with `verify`, or raise deploy.may_lose if the loss is meant."
        try:
            if not (fault := self._tried(door, row)):
                door.ask("keep", digest=self.parcel.digest)
                row["status"] = "deployed"
                log.info(
                    "%s has the head: its acceptance length went from %.2f to %.2f.",
                    door.url,
                    *(row[when]["acceptance_length"] for when in ("before", "after")),
                )
                return
        except EagleTrainError as error:
            fault, fix = error.cause, error.fix
        except BaseException:
            with suppress(EagleTrainError):
                self._put_back(door)
            raise
        try:
            self._put_back(door)
            row["status"], outcome = "rolled back", "It has its old head again."
        except EagleTrainError:
            row["status"], outcome = (
                "unknown",
                "It may still have the new head, which the same command undoes.",
            )
        self.findings.append(
            Finding("deploy_failed", "error", f"The head failed on {door.url}: {fault}. {outcome}", fix)
        )

    def to(self, doors: Sequence[Door]) -> dict[str, Any]:
        """No server is changed unless all can take the head, and none after one that fails."""
        rows: list[dict[str, Any]] = [{"url": door.url, "status": "unchanged"} for door in doors]
        for door, row in zip(doors, rows, strict=True):
            if obstacle := self.parcel.obstacle(door.state):
                row |= {"status": "needs a restart", "restart_command": _restart_line(door, self.parcel)}
                fix = "Restart it with the line below" + (
                    "." if door.state else ", and with its other flags."
                )
                self.findings.append(
                    Finding(
                        "needs_restart",
                        "error",
                        f"{door.url} cannot take the head while it runs: {obstacle}.",
                        fix,
                    )
                )
        for door, row in zip(doors, rows, strict=True):
            if all(finding.severity != "error" for finding in self.findings):
                self._change(door, row)
        return {
            "head": str(self.parcel.place),
            "deployed": all(row["status"] in ("deployed", "already served") for row in rows),
            "servers": rows,
            "findings": [asdict(finding) for finding in self.findings],
        }
