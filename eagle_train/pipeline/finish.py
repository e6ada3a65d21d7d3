"""Export the best head, measure it on the test split, and write the report."""

from dataclasses import asdict, replace
from typing import Any

from eagle_train.assess.figures import acceptance_findings, figures
from eagle_train.assess.gate import weight_findings
from eagle_train.assess.lossless import check_lossless
from eagle_train.assess.report.appraisal import DEEPEST, Reply, appraise
from eagle_train.assess.report.speedup import draft_cost
from eagle_train.errors import EagleTrainError, failure_of
from eagle_train.files import read_versioned, write_json
from eagle_train.formats.config import read_head_config
from eagle_train.formats.folder import StoredHead, read_head
from eagle_train.head.vocabulary import coverage
from eagle_train.pipeline import splits
from eagle_train.pipeline.data import data_summary
from eagle_train.pipeline.prepare import GROW_BELOW_COVERAGE, acceptance_length, measure
from eagle_train.pipeline.reporting import judged, write_report
from eagle_train.pipeline.run import RUN_VERSION
from eagle_train.pipeline.sampling import mix
from eagle_train.pipeline.session import Session
from eagle_train.records import Finding
from eagle_train.target.model import TargetModel
from eagle_train.training.checkpoints import Checkpoints
from eagle_train.training.tracking import read_metrics

REPORT_VERSION = 1
RUNTIME_PROMPTS = 3
MEASURED = {
    "not_lossless",
    "wrong_target",
    "embedding",
    "low_acceptance",
    "long_context",
    "vocab_coverage",
    "no_gain",
}
"""The findings that come of weights or replies. The others follow from the configs."""


def export_best(session: Session, steps: int) -> None:
    """Write `head/`. A continued head that gained nothing on the validation split stays as it was."""
    run, init = session.run, session.recipe.head.init
    start = run.start()
    head = read_head(run.folder / "start", session.tensors)
    outcome: dict[str, Any] = {"steps": steps, "best_step": 0, "kept_old_head": False}
    if steps:
        checkpoints = Checkpoints(run.folder / "checkpoints")
        best = checkpoints.best() or checkpoints.latest()
        if best is None or best.validation is None:
            raise EagleTrainError(
                f"No checkpoint in {checkpoints.folder} can be exported", "Delete that folder, and run again."
            )
        old = start["old_head"]
        outcome |= {"best_step": best.step, "validation_acceptance_length": best.validation}
        if init and old["on_its_own_layers"] and best.validation <= old["validation"]:
            head, outcome["kept_old_head"] = read_head(init, session.tensors), True
        else:
            trained = {name: value.to(head.dtype) for name, value in best.weights.items()}
            head = replace(head, weights=head.weights | trained)
    write_json(run.folder / "outcome.json", {"version": RUN_VERSION, **outcome})
    head.write(run.folder / "head")


def _run_the_runtime(session: Session, head: StoredHead) -> tuple[dict[str, Any], list[Finding]]:
    run = session.run
    if session.source:
        return {"status": "not run", "reason": "--from leaves the target alone; `verify` runs this check"}, []
    shortest = sorted(splits.items(run, "test"), key=lambda item: item.prompt_tokens)[:RUNTIME_PROMPTS]
    prompts = [run.tokens(item.key)[: item.prompt_tokens].tolist() for item in shortest]
    try:
        model = TargetModel(session.target, session.recipe.target, head.config.spec.aux_layers)
        return check_lossless(model, head.build(session.tensors), prompts, session.recipe.eval.k)
    except Exception as error:  # The head is finished, and its report must not depend on the target's code.
        return {"status": "not run", "reason": failure_of(error).cause.rstrip(".")}, []


def training_summary(session: Session) -> dict[str, Any]:
    folder = session.run.folder
    outcome = read_versioned(folder / "outcome.json", RUN_VERSION)
    del outcome["version"]
    key = "validation_acceptance_length"
    curve = [
        {"step": row["step"], "acceptance_length": row[key]} for row in read_metrics(folder) if key in row
    ]
    return outcome | {
        "validation_curve": curve,
        "old_head": session.run.start()["old_head"],
    }


def _measured(session: Session, traffic: dict[str, Any] | None) -> tuple[dict[str, Any], list[Reply]]:
    """Every figure and every check is of the exported files, read back."""
    run, k, folder = session.run, session.recipe.eval.k, session.run.folder / "head"
    head, training = read_head(folder, session.tensors), training_summary(session)
    scores = measure(session, head, "test", depth=DEEPEST)
    covered = coverage(
        head.draft_ids, splits.token_counts(run, splits.items(run, "test"), session.target.vocab_size)
    )
    runtime, findings = _run_the_runtime(session, head)
    findings += weight_findings(head, session.tensors)
    findings += acceptance_findings(scores, k, head.config.trained_context)
    if covered < GROW_BELOW_COVERAGE:
        fix = "Give more traffic, raise head.draft_vocab_size, or with --init set head.grow_vocab=true."
        findings.append(
            Finding(
                "vocab_coverage",
                "warning",
                f"The draft vocabulary has {covered:.1%} of the test replies' tokens.",
                fix,
            )
        )
    if training["kept_old_head"]:
        message = "Training did not beat the old head on the validation split, so the old head was exported."
        findings.append(
            Finding("no_gain", "warning", message, "Give more traffic, or lower train.learning_rate.")
        )
    result = {
        "version": REPORT_VERSION,
        **figures(scores, k),
        "aux_layers": list(head.config.spec.aux_layers),
        "draft_vocab_size": len(head.draft_ids),
        "vocab_coverage": covered,
        "traffic": traffic,
        "data": data_summary(run),
        "training": training,
        "runtime": runtime,
        "samples": session.recipe.eval.samples,
        "findings": [asdict(finding) for finding in findings],
    }
    if splits.keys(run, "test", replay=True):
        result["replay_acceptance_length"] = acceptance_length(session, head, "test", replay=True)
    rows = {row.key: row for row in run.rows}
    replies = [
        Reply(s, run.tokens(s.key).tolist(), (row := rows[s.key]).conversation, row.source, row.script)
        for s in scores
    ]
    cost = draft_cost(head.config.spec, session.target)
    return result | appraise(replies, k, cost, run.start()["old_rounds"]), replies


def current_report(session: Session, traffic: dict[str, Any] | None) -> dict[str, Any]:
    """The head is measured once, and judged at every call: the engine that will serve it may have changed."""
    run, recipe, target = session.run, session.recipe, session.target
    path, head = run.folder / "report.json", run.folder / "head"
    spec = read_head_config(head, target).spec

    def judge(result: dict[str, Any]) -> dict[str, Any]:
        answered = (row for row in run.rows if row.key in run.journal and row.key not in run.skipped)
        own = [finding for finding in result["findings"] if finding["code"] in MEASURED]
        own += map(asdict, session.state_findings())
        result = result | {"findings": own, "sampling": mix(row.temperature for row in answered)}
        return judged(result, head, recipe, target, spec, session.vllm)

    stored = read_versioned(path, REPORT_VERSION) if path.exists() else None
    result = judge(stored) if stored and stored["samples"] == recipe.eval.samples else None
    if stored and result == stored:
        return stored
    replies: list[Reply] = []
    if result is None or recipe.eval.samples:  # The page's replies are not stored.
        measured, replies = _measured(session, traffic)
        result = judge(measured)
    write_json(path, write_report(run.folder / "report.html", result, replies, recipe, target))
    return read_versioned(path, REPORT_VERSION)
