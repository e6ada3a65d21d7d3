"""What a run says, or refuses, before its first request."""

from eagle_train.formats.config import read_head_config
from eagle_train.formats.vllm_versions import EXTRA_NORMS, vllm_findings
from eagle_train.pipeline.engine import refuse_what_needs_a_later_vllm
from eagle_train.pipeline.run import Row
from eagle_train.pipeline.sampling import announce, sampling_findings
from eagle_train.pipeline.session import Session
from eagle_train.progress import log
from eagle_train.teacher.command_checks import check_extraction, command_findings


def brief(session: Session, rows: list[Row], *, asks: bool, training: bool) -> None:
    """`asks` is whether the target has work to do."""
    run, recipe, target, vllm, spec = session.run, session.recipe, session.target, session.vllm, session.head
    if asks:
        check_extraction(recipe, target)
    if run.training_began and rows == run.rows:
        spec = read_head_config(run.folder / "start", target).spec
    elif training:
        refuse_what_needs_a_later_vllm(spec, target, vllm)
    if vllm.version:
        log.info("The head is for vLLM %s. server.vllm_version names another.", vllm.version)
    elif spec.fc_norm or spec.norm_output:
        log.info("The head needs vLLM 0.%d or later. For an older one, set server.vllm_version.", EXTRA_NORMS)
    announce(row.temperature for row in rows)
    launches = asks and recipe.server.launch and not recipe.server.urls
    findings = vllm_findings(spec, target, vllm) + command_findings(
        recipe, target, spec, release=vllm.release, extraction=launches
    )
    for finding in findings + sampling_findings(recipe, target) + session.state_findings():
        outcome = ' As it is, the verdict will be "do not ship".' * (finding.severity == "error")
        log.warning("%s", f"{finding.message}{outcome} {finding.fix}".strip())
