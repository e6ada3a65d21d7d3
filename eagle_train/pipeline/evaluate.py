"""`eval`: a head's acceptance on some traffic."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import torch

from eagle_train.assess.figures import acceptance_findings, figures
from eagle_train.errors import InputError
from eagle_train.formats.folder import read_head
from eagle_train.pipeline import splits
from eagle_train.pipeline.options import Location, Locations, Options, listed, resolve, target_of
from eagle_train.pipeline.run import Run
from eagle_train.pipeline.session import fingerprints, pinned
from eagle_train.progress import track
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.target.tensors import TargetTensors, read_tensors
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.traffic import open_traffic
from eagle_train.training.scoring import score


class _Material:
    """Features for each request: from a run where it has them, else from the teacher, unrounded and unsaved."""

    def __init__(
        self, recipe: Recipe, tensors: TargetTensors, layers: tuple[int, ...], source: Run | None
    ) -> None:
        self.recipe, self.tensors, self.layers, self.source = recipe, tensors, layers, source
        self.skipped: Counter[str] = Counter()
        self.cut = 0

    def features(self, keys: list[str], requests: Iterator[Request]) -> Iterator[Features]:
        source, unanswered, uncaptured = self.source, set(), {}
        has_layers = source and source.store.fingerprint.get("head.aux_layers") == list(self.layers)
        for key in keys:
            if source and key in source.skipped:
                self.skipped[source.skipped[key]["reason"]] += 1
            elif source and key in source.journal:
                self.cut += source.journal.entries[key].cut
                if has_layers and key in source.store:
                    yield source.store.read(key)
                else:
                    uncaptured[key] = source.journal.read(key)
            else:
                unanswered.add(key)
        if unanswered or uncaptured:
            yield from self._from_teacher(
                (r for r in requests if r.key in unanswered), len(unanswered), uncaptured
            )

    def _from_teacher(
        self, requests: Iterator[Request], count: int, uncaptured: dict[str, Sample]
    ) -> Iterator[Features]:
        with (
            tempfile.TemporaryDirectory() as scratch,
            open_teacher(self.recipe, self.tensors, self.layers, Path(scratch), states=True) as teacher,
            track("Evaluating", count + len(uncaptured), "requests") as advance,
        ):
            for stage in (Sample, Features):
                results = (
                    teacher.generate(requests)
                    if stage is Sample
                    else teacher.capture(list(uncaptured.values()))
                )
                for result in watch_faults(results, stage):
                    if isinstance(result, Sample):
                        uncaptured[result.key] = result
                        self.cut += result.cut
                        continue
                    uncaptured.pop(result.key, None)
                    advance(1)
                    if isinstance(result, Skip):
                        self.skipped[result.reason] += 1
                    else:
                        yield result


def evaluate(
    head: Location,
    *,
    traffic: Locations = (),
    recipe: Location | None = None,
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score every request in `traffic`. With only `from_run`, score that run's test split."""
    source = None if from_run is None else Run.existing(from_run)
    base = source and source.reusable_recipe() | {
        "traffic": source.state["recipe"]["traffic"] | {"limit": None}
    }
    settings = pinned(resolve(recipe, options, base), source)
    if source:
        source.check(
            source.state["stages"]["replies"],
            fingerprints(settings, ())["replies"],
            "Use that value, or leave out --from.",
        )
    target = (source and source.target(settings)) or target_of(settings)
    tensors = source.tensors(target) if source else read_tensors(target)
    stored, k = read_head(head, tensors), settings.eval.k
    network = stored.build(tensors).to("cuda" if torch.cuda.is_available() else "cpu")
    material = _Material(settings, tensors, stored.config.spec.aux_layers, source)

    if source and not listed(traffic):
        scores = score(network, material.features(splits.keys(source, "test"), iter(())), k)
    else:
        with open_traffic(listed(traffic), settings.traffic, hold_out=False) as found:
            scores = score(network, material.features([r.key for r in found.requests()], found.requests()), k)
    if not scores:
        reason = next(iter(material.skipped), "no reply has two tokens or more")
        raise InputError(f"There is nothing to score: {reason}", "Check the traffic, and --max-tokens.")
    findings = acceptance_findings(scores, k, stored.config.trained_context)
    return figures(scores, k) | {
        "replies_cut": material.cut,
        "skipped": dict(material.skipped),
        "findings": [asdict(f) for f in findings],
    }
