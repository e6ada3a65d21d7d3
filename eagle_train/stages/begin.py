"""Settle which requests the run has, say or refuse what is known by then, and bring in work to reuse."""

import numpy as np

from eagle_train.drafts.config import locate, read_head_config
from eagle_train.drafts.folder import read_head
from eagle_train.drafts.kinds import SHIPPED, kind_of
from eagle_train.engines.command_checks import check_extraction, command_findings
from eagle_train.engines.findings import refuse_what_needs_a_later_vllm
from eagle_train.engines.vllm_versions import vllm_findings
from eagle_train.progress import log, waiting
from eagle_train.run import status
from eagle_train.run.attempt import Run
from eagle_train.run.folder import READING, StoredRun
from eagle_train.run.incumbent import further_layers
from eagle_train.run.index import Index
from eagle_train.run.requests import Requests
from eagle_train.run.sampling import announce, sampling_findings
from eagle_train.run.status import Stage
from eagle_train.sizing.capacity import refuse_what_cannot_fit
from eagle_train.stages import incumbent
from eagle_train.target.tensors import read_tensors


@waiting("the run to be checked and indexed")
def begin(run: Run, requests: Requests, *, states: bool, training: bool) -> None:
    """Leaves `run.json`, the index and `target/`. Nothing is written before the last refusal."""
    status.check_settings(run)
    further = further_layers(run.incumbent, run.spec)
    index = status.index_for(run, traffic := requests.index())
    if index != run.index or not status.finished(run, Stage.FIT):
        wanted = status.unstored(run, own := index.own)
        _brief(run, own, asks=bool(wanted.any()), training=training)
        refuse_what_cannot_fit(run, own, requests.among(own, wanted), states=states, training=training)
    stamped = requests.stamp and index.own == traffic
    run.traffic = {"stamp": requests.stamp, "summary": requests.summary} if stamped else None
    _record(run, index)
    if run.source:
        borrow(run, run.source)
    incumbent.begin_store(run, further)


def _brief(run: Run, index: Index, *, asks: bool, training: bool) -> None:
    """`asks` is whether the target has work to do."""
    recipe, target, vllm, spec = run.recipe, run.target, run.vllm, run.spec
    if asks:
        check_extraction(recipe, target, spec.aux_layers)
    if run.training_began and index == run.index.own:
        spec = read_head_config(run.folder / "start", target).spec
    elif training:
        refuse_what_needs_a_later_vllm(spec, target, vllm)
        # A checkpoint may lack it, or hold it in a form that we cannot read.
        if asks and spec.kind in SHIPPED:
            read_head(locate(recipe.head.init or spec.kind, target), None)
    if vllm.version:
        log.info("The head is for vLLM %s. server.vllm_version names another.", vllm.version)
    elif releases := kind_of(spec).vllm_features(spec).values():
        log.info(
            "The head needs vLLM 0.%d or later. For an older one, set server.vllm_version.", max(releases)
        )
    announce(index.count(lambda kind: kind.temperature))
    launches = asks and recipe.server.launch and not recipe.server.urls
    findings = vllm_findings(spec, target, vllm)
    findings += command_findings(recipe, target, spec, vllm=vllm, extraction=launches)
    for finding in findings + sampling_findings(recipe, target) + status.state_findings(run):
        outcome = ' As it is, the verdict will be "do not ship".' * (finding.severity == "error")
        log.warning("%s", f"{finding.message}{outcome} {finding.fix}".strip())


def _record(run: Run, index: Index) -> None:
    recipe, source, origin = run.recipe, run.source, None
    if not run.copied_target(recipe):
        origin = source if source and source.copied_target(recipe) else read_tensors(run.target)
    if status.must_train_again(run, index):
        earlier = status.set_training_aside(run)
        log.info("The traffic has grown, so training starts again. The earlier head is in %s.", earlier)
    if not run.training_began:
        run.state.reading = READING
    if not len(run.journal):
        run.skipped = {}
    run.index, run.sampling = index, None if run.as_sent else run.target.sampling
    if not recipe.server.vllm_version:
        run.state.vllm_version = run.vllm.version
    run.state.recipe, run.state.forgotten = recipe.model_dump(mode="json"), sorted(run.forgotten)
    if not run.exists:
        run.save()
    if origin:
        run.keep_target(origin)
    run.state.stages = status.fingerprints(run)
    run.upgrade()
    run.store.begin(run.state.stages["features"], recipe.store.half_cap)
    run.mend_tokens()


def borrow(run: Run, source: StoredRun) -> None:
    """Whatever the source has for the requests of the index."""
    run.state.prompt_check = run.state.prompt_check or source.state.prompt_check
    run.journal.borrow(source.journal, run.index.keys)
    for key in source.skipped:
        if not run.training_began and run.index.place(key) is not None and key not in run.store:
            # Without --server, the target is left alone even for faults that may have passed.
            settled = {} if run.recipe.server.urls else {"permanent": True}
            run.skipped.setdefault(key, source.skipped[key] | settled)
    if not status.states_suit(run, source):
        log.info(
            "%s has no states that suit this run's aux layers, type and server, so only its replies are reused.",
            source.folder,
        )
    elif (source.store.has(run.index.keys) & ~run.holdings.captured).any():
        run.store.borrow(source.store, status.held_out_first(run))
        if run.state.capture is None:
            run.state.capture, run.state.unchecked = source.state.capture, source.state.unchecked
    if run.forgotten:
        theirs = source.index
        gone = theirs.own.having(run.forgotten_keys)[theirs.parents(theirs.branches)]
        if run.store.has(keys := np.concatenate([run.forgotten_keys, theirs.branches[gone]])).any():
            run.store.remove(keys)
    run.save()
