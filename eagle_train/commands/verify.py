"""`verify`: the gate before deployment."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Unpack

from eagle_train.assess.lossless import check_lossless, lossless_findings
from eagle_train.assess.replies import Replies
from eagle_train.assess.scorer import Scorer
from eagle_train.assess.servers.prediction import against_server
from eagle_train.assess.servers.roles import find_roles
from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.folder import StoredHead, read_head, weight_findings
from eagle_train.engines.command_checks import command_findings
from eagle_train.engines.findings import config_findings, for_any_engine
from eagle_train.errors import HeadError
from eagle_train.progress import waiting
from eagle_train.recipe.load import shipped
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location, Locations, Options, listed, resolve
from eagle_train.records import Features, Finding, Request, Sampling
from eagle_train.run.settings import serving_vllm
from eagle_train.target.spec import TargetSpec, target_of
from eagle_train.target.tensors import TargetTensors, read_tensors, wrong_tokens
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.jobs import Job, JobMaker
from eagle_train.traffic import Traffic, open_traffic

DEFAULTS = {"traffic": {"limit": 16}, "generate": {"max_tokens": 64}, "eval": {"concurrency": [1, 4]}}
GREEDY = Sampling(0.0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)


def _greedy(found: Traffic) -> Iterator[Request]:
    return (replace(each, sampling=GREEDY, logged_reply=None, constraints={}) for each in found.requests())


def _in_this_process(
    recipe: Recipe, tensors: TargetTensors, stored: StoredHead, found: Traffic
) -> tuple[dict[str, Any], list[Finding]]:
    def prompts(target: TargetSpec) -> Iterator[list[int]]:
        jobs = JobMaker(
            Tokenizer(target, recipe.target.trust_remote_code), recipe.generate, target, target.context
        )
        yield from (job.prompt for job in map(jobs.plan, _greedy(found)) if isinstance(job, Job))

    runtime, findings = check_lossless(recipe, tensors, stored, prompts(tensors.spec))
    return {"runtime": runtime}, findings


def _on_the_server(
    recipe: Recipe, tensors: TargetTensors, stored: StoredHead, found: Traffic
) -> tuple[dict[str, Any], list[Finding]]:
    wrong: list[bool] = []

    def checked(samples: Iterable[Features], k: int) -> Iterator[Features]:
        for sample in samples:
            if sample.final is not None:
                reply = sample.tokens[sample.prompt_length :].tolist()
                wrong.extend(wrong_tokens(tensors.logits(sample.final), reply))
            yield sample

    scorer, requests = Scorer(stored, tensors, recipe.compute), partial(_greedy, found)
    with Replies(recipe, tensors, [scorer]) as replies:
        if (roles := find_roles(scorer, replies, requests)) is None:
            message = "No --server is speculating, or none shows its counters at /metrics."
            fix = "Start it with the serve command of `plan` or `distill`."
            return {}, [Finding("server_mismatch", "error", message, fix)]
        served = against_server(roles, scorer, replies, requests, found.summary["requests"], checked)
    findings = served.findings
    if not wrong:
        findings.append(
            Finding("not_run", "info", "Without the final states, the served tokens were not checked.")
        )
    findings += lossless_findings(wrong, "Try vLLM without the head, and report it to vLLM.")
    return served.result | {"max_model_len": roles.head.context}, findings


@waiting("`verify` to finish")
def verify(
    head: Location,
    *,
    config_only: bool = False,
    max_model_len: int | None = None,
    draft_max_model_len: int | None = None,
    traffic: Locations = (),
    recipe: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Check a head's config, then its weights, then generation.

    `ok` is false if any finding is an error, and `complete` is false if a check could not run.
    """
    settings = resolve(recipe, options, under=DEFAULTS)
    target, vllm = target_of(settings), serving_vllm(settings)
    result: dict[str, Any] = {}
    findings: list[Finding] = []
    spec = None
    try:
        config = read_head_config(head, target, vllm)
        spec = config.spec
        if not config_only:
            tensors = read_tensors(target)
            stored = read_head(head, tensors, config)
            findings += weight_findings(stored, tensors)
            paths = listed(traffic) or [str(shipped("data"))]
            check = _on_the_server if settings.server.urls else _in_this_process
            with open_traffic(paths, settings.traffic, hold_out=False) as found:
                result, more = check(settings, tensors, stored, found)
            findings += more
    except HeadError as error:
        findings.append(Finding(error.code, "error", f"{error.cause}.", error.fix))
    if spec:
        served_context = max_model_len or result.get("max_model_len")
        checked = config_findings(head, spec, target, served_context, draft_max_model_len, vllm)
        checked += command_findings(settings, target, spec, vllm=vllm, extraction=False)
        findings = for_any_engine(checked, vllm) + findings
    return result | {
        "ok": all(f.severity != "error" for f in findings),
        "complete": all(f.code != "not_run" for f in findings),
        "findings": [asdict(f) for f in findings],
    }
