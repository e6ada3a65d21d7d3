"""The incumbent's part in the stages: a store for its further layers, and its score for the report."""

from typing import Any

from eagle_train.assess.baseline import Baseline
from eagle_train.files import remove
from eagle_train.records import Features
from eagle_train.run import splits
from eagle_train.run.attempt import Run
from eagle_train.store.features import FeatureStore
from eagle_train.store.layers import with_layers

STATES_GONE = "The run no longer has the states of its test split."


def begin_store(run: Run, layers: tuple[int, ...]) -> None:
    """Under a disk cap there is none, and the report streams those states. One that is damaged is begun again."""
    store, source = run.incumbent_store, run.source
    fingerprint = run.store.fingerprint | {"head.aux_layers": list(layers)}
    if store.tree.damage.names() or run.streams or (layers and store.fingerprint != fingerprint):
        remove(store.folder)
        run.incumbent_store = store = FeatureStore(store.folder)
    if layers and not run.streams:
        store.begin(fingerprint)
        store.tree.mend(run.journal.tokens_of)
        if source and not len(store) and source.incumbent_store.fingerprint == fingerprint:
            store.borrow(source.incumbent_store, run.index.keys)
            if store.has(run.forgotten_keys).any():
                store.remove(run.forgotten_keys)


def keep_states(run: Run, features: Features) -> None:
    """`features` have its layers beside the head's."""
    request = run.index.find(features.key)
    if request.split == "test" and not request.replay:
        run.incumbent_store.add(with_layers(run.incumbent_store.layers, features))


def _may_ask(run: Run) -> bool:
    """`--from` leaves the target alone, unless more was asked."""
    return bool(not run.source or run.streams or run.recipe.eval.incumbent or run.recipe.server.urls)


def scored_baseline(run: Run) -> Baseline | None:
    if not run.incumbent:
        return None
    baseline = Baseline(run.incumbent, run.vllm)
    baseline.score_stored(run, splits.keys(run, "test"), may_ask=_may_ask(run))
    return baseline


def has_todays(run: Run, report: dict[str, Any]) -> bool:
    """Whether a stored report was measured beside today's incumbent, as far as that can be done."""
    had, wanted = report.get("incumbent"), run.incumbent
    if not had or had["row"] == "old_head":
        return not (wanted and (wanted.spec or wanted.obstacle))
    if not wanted or had["name"] != wanted.name:
        return False
    if wanted.spec and had["mark"] != wanted.mark:  # One that can no longer be read keeps its figures.
        return False
    return not (had["obstacle"] and wanted.spec and _may_ask(run))


def without_its_score(run: Run, report: dict[str, Any]) -> dict[str, Any]:
    """For a report that lacks today's incumbent, and cannot be measured again."""
    baseline = Baseline(run.incumbent, run.vllm) if run.incumbent else None
    if baseline and baseline.incumbent.spec:
        baseline.obstacle = STATES_GONE
    comparison = {name: row for name, row in report["comparison"].items() if name != "incumbent"}
    return report | {"comparison": comparison, "incumbent": baseline and baseline.as_json()}
