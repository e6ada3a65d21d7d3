"""Export the best head, measure it on the test split, and write the report."""

from dataclasses import asdict, replace
from typing import Any

from eagle_train.assess.figures import acceptance_findings, figures
from eagle_train.assess.gate import config_findings, weight_findings
from eagle_train.assess.lossless import check_lossless
from eagle_train.assess.report.appraisal import DEEPEST, Reply
from eagle_train.errors import EagleTrainError, InputError, failure_of
from eagle_train.files import read_versioned, write_json
from eagle_train.formats.folder import StoredHead, read_head
from eagle_train.head.vocabulary import coverage
from eagle_train.pipeline import splits
from eagle_train.pipeline.data import data_summary
from eagle_train.pipeline.prepare import GROW_BELOW_COVERAGE, acceptance_length, measure
from eagle_train.pipeline.reporting import write_report
from eagle_train.pipeline.run import RUN_VERSION
from eagle_train.pipeline.session import Session
from eagle_train.records import Finding
from eagle_train.target.model import TargetModel
from eagle_train.training.checkpoints import Checkpoints
from eagle_train.training.tracking import read_metrics

REPORT_VERSION = 1
RUNTIME_PROMPTS = 3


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
    except InputError as error:
        return {"status": "not run", "reason": error.cause}, []
    except Exception as error:  # The head is finished, and its report must not depend on the target's code.
        reason = failure_of(error).cause
        finding = Finding(
            "not_run", "warning", f"The lossless check could not run: {reason}.", "Run `verify`."
        )
        return {"status": "not run", "reason": reason}, [finding]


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


def _write_report(session: Session, traffic: dict[str, Any] | None) -> None:
    """Every figure and every check is of the exported files, read back."""
    run, k, folder = session.run, session.recipe.eval.k, session.run.folder / "head"
    head, training = read_head(folder, session.tensors), training_summary(session)
    scores = measure(session, head, "test", depth=DEEPEST)
    covered = coverage(
        head.draft_ids, splits.token_counts(run, splits.items(run, "test"), session.target.vocab_size)
    )
    runtime, findings = _run_the_runtime(session, head)
    findings += config_findings(folder, head.config.spec, session.target) + weight_findings(
        head, session.tensors
    )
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
        "head": str(folder),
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
    old = run.start()["old_rounds"]
    page = run.folder / "report.html"
    result = write_report(page, result, replies, session.recipe, session.target, head.config.spec, old)
    write_json(run.folder / "report.json", result)


def current_report(session: Session, traffic: dict[str, Any] | None) -> dict[str, Any]:
    """It is written again only if the page should show more or fewer replies."""
    path = session.run.folder / "report.json"
    if not path.exists() or read_versioned(path, REPORT_VERSION)["samples"] != session.recipe.eval.samples:
        _write_report(session, traffic)
    return read_versioned(path, REPORT_VERSION)
