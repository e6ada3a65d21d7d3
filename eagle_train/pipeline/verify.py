"""`verify`: the gate before deployment."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, Unpack

from eagle_train.assess.gate import config_findings, weight_findings
from eagle_train.assess.lossless import check_lossless, lossless_findings
from eagle_train.errors import HeadError, InputError
from eagle_train.formats.config import read_head_config
from eagle_train.formats.folder import StoredHead, read_head
from eagle_train.pipeline.engine import for_any_engine, serving_vllm
from eagle_train.pipeline.evaluation import Evaluation
from eagle_train.pipeline.options import Location, Locations, Options, listed, resolve, target_of
from eagle_train.recipe.load import shipped
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Finding, Request, Sampling
from eagle_train.target.model import LoadFailed, TargetModel
from eagle_train.target.tensors import TargetTensors, read_tensors, wrong_tokens
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.command_checks import command_findings
from eagle_train.teacher.jobs import Job, Planner
from eagle_train.traffic import open_traffic

DEFAULTS = {"traffic": {"limit": 16}, "generate": {"max_tokens": 64}, "eval": {"concurrency": [1, 4]}}
RUNTIME_PROMPTS = 3


def _in_this_process(
    recipe: Recipe, tensors: TargetTensors, stored: StoredHead, requests: list[Request]
) -> tuple[dict[str, Any], list[Finding]]:
    target = tensors.spec
    try:
        planner = Planner(
            Tokenizer(target, recipe.target.trust_remote_code), recipe.generate, target, target.context
        )
        prompts = [job.prompt for job in map(planner.plan, requests) if isinstance(job, Job)]
        if not prompts:
            raise InputError("None of the requests can be used", "Give other traffic.")
        model = TargetModel(target, recipe.target, stored.config.spec.aux_layers)
    except InputError as error:
        message = f"Lossless generation was not checked. {error.cause}."
        finding = Finding(
            "not_run", "error" if isinstance(error, LoadFailed) else "info", message, "Pass --server."
        )
        return {"runtime": {"status": "not run", "reason": error.cause}}, [finding]
    runtime, findings = check_lossless(model, stored.build(tensors), prompts[:RUNTIME_PROMPTS], recipe.eval.k)
    return {"runtime": runtime}, findings


def _on_the_server(
    recipe: Recipe, tensors: TargetTensors, stored: StoredHead, requests: list[Request]
) -> tuple[dict[str, Any], list[Finding]]:
    verdicts: list[bool] = []

    def checked(samples: Iterable[Features]) -> Iterator[Features]:
        for sample in samples:
            if sample.final is not None:
                verdicts.extend(
                    wrong_tokens(tensors.logits(sample.final), sample.tokens[sample.prompt_length :].tolist())
                )
            yield sample

    with Evaluation(recipe, tensors, stored) as evaluation:
        if (teacher := evaluation.serving_teacher()) is None:
            message = "No --server is speculating, or none shows its counters at /metrics."
            return {}, [
                Finding(
                    "server_mismatch",
                    "error",
                    message,
                    "Start it with the serve command of `plan` or `distill`.",
                )
            ]
        result = evaluation.against_server(teacher, requests, checked)
        context = min(probed.context for probed in teacher.fleet.values() if probed.serves_a_head)
    # Acceptance on sample prompts says nothing about the head's own traffic.
    findings = [
        Finding(**found)
        for found in result.pop("findings")
        if found["code"] not in ("low_acceptance", "long_context")
    ]
    if not verdicts:
        findings.append(
            Finding("not_run", "info", "Without the final states, the served tokens were not checked.")
        )
    return result | {"max_model_len": context}, findings + lossless_findings(
        verdicts, "Try vLLM without the head, and report it to vLLM."
    )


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
    target = target_of(settings)
    result: dict[str, Any] = {}
    findings: list[Finding] = []
    spec = None
    try:
        config = read_head_config(head, target)
        spec = config.spec
        if not config_only:
            tensors = read_tensors(target)
            stored = read_head(head, tensors, config)
            findings += weight_findings(stored, tensors)
            with open_traffic(
                listed(traffic) or [str(shipped("data"))], settings.traffic, hold_out=False
            ) as found:
                greedy = Sampling(0.0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)
                requests = [
                    replace(request, sampling=greedy, logged_reply=None) for request in found.requests()
                ]
            result, more = (_on_the_server if settings.server.urls else _in_this_process)(
                settings, tensors, stored, requests
            )
            findings += more
    except HeadError as error:
        findings.append(Finding(error.code, "error", f"{error.cause}.", error.fix))
    if spec:
        served_context = max_model_len or result.get("max_model_len")
        vllm = serving_vllm(settings)
        checked = config_findings(head, spec, target, served_context, draft_max_model_len, vllm)
        checked += command_findings(settings, target, spec, release=vllm.release, extraction=False)
        findings = for_any_engine(checked, vllm) + findings
    return result | {
        "ok": all(f.severity != "error" for f in findings),
        "complete": all(f.code != "not_run" for f in findings),
        "findings": [asdict(f) for f in findings],
    }
