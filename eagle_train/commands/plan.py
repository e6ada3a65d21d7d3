"""`plan`: the head that a recipe would give, the servers that it needs, and what the run would take."""

import random
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from eagle_train.drafts import vocabulary
from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.config import HeadConfig, design_head, names_shipped, with_origin
from eagle_train.drafts.kinds import kind_of, meta_head
from eagle_train.engines.command_checks import command_findings, extraction_obstacle
from eagle_train.engines.command_lines import extraction_line, serve_command
from eagle_train.engines.findings import engine_findings
from eagle_train.errors import InputError
from eagle_train.progress import log, waiting
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location, Locations, Options, listed, resolve
from eagle_train.records import Finding, Sample
from eagle_train.run.incumbent import Incumbent, further_layers, run_incumbent
from eagle_train.run.prompt_check import check_prompts, prompt_findings
from eagle_train.run.sampling import sampled_target
from eagle_train.run.settings import serving_vllm
from eagle_train.sizing import capacity, estimate
from eagle_train.sizing.ranks import idle_findings
from eagle_train.sizing.workload import Workload, measure_workload
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec, target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.interface import Teacher
from eagle_train.teacher.jobs import Renderer
from eagle_train.traffic import Traffic, open_traffic
from eagle_train.training.backend import rank_count

Check = dict[str, Any] | None
VOCABULARY_GROWTH = 0.5
"""Distinct tokens grow as about this power of a text's length (Heaps' law)."""


def _answer(teacher: Teacher, traffic: Traffic, sample: int) -> list[Sample]:
    count = traffic.summary["requests"]
    chosen = set(random.Random(0).sample(range(count), min(sample, count)))
    answers = teacher.generate(request for at, request in enumerate(traffic.requests()) if at in chosen)
    if not (samples := [answer for answer in answers if isinstance(answer, Sample)]):
        raise InputError(
            "None of the sampled requests gave a reply", "Check that the traffic is for this target."
        )
    return samples


def _check(traffic: Traffic, renderer: Renderer | None, recipe: Recipe, target: TargetSpec) -> Check:
    if traffic.summary["requests_with"]["token_counts"]:
        try:
            return check_prompts(
                traffic, renderer or Tokenizer(target, recipe.target.trust_remote_code), recipe
            )
        except InputError as error:
            log.warning("Prompts were not compared with the log's tokens. %s.", error.cause)
    return None


def _size_up(
    traffic: Traffic, sample: int, recipe: Recipe, target: TargetSpec, spec: HeadSpec
) -> tuple[Workload, HeadSpec, Check]:
    if not sample:
        workload = measure_workload(traffic.requests(), recipe, target, recipe.generate.max_tokens)
        return workload, spec, _check(traffic, None, recipe, target)
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_teacher(recipe, read_tensors(target), spec.aux_layers, Path(scratch), "replies") as teacher,
    ):
        samples, check = _answer(teacher, traffic, sample), _check(traffic, teacher.renderer, recipe, target)
    tokens = [token for answered in samples for token in answered.reply]
    workload = measure_workload(traffic.requests(), recipe, target, len(tokens) / len(samples))
    distinct = len(set(tokens)) * (workload.reply_tokens / len(tokens)) ** VOCABULARY_GROWTH
    return workload, vocabulary.sized(spec, recipe.head, distinct), check


def _incumbent_findings(
    incumbent: Incumbent | None, obstacle: InputError | None, token_bytes: int, all_bytes: int
) -> list[Finding]:
    if incumbent is None or not (incumbent.spec or incumbent.obstacle):
        return []
    parts, fix = (
        [f"The report's baseline is {incumbent.title}."],
        "If you serve another draft, name it with --incumbent. For none, name ngram.",
    )
    if reason := incumbent.obstacle or obstacle:
        parts += [
            f"It cannot be scored. {reason}",
            'The verdict is "do not ship" until `eval --against` has timed both.',
        ]
        return [Finding("incumbent", "warning", " ".join(parts), fix)]
    if token_bytes:
        in_all = f", about {all_bytes / 1e9:,.2f} GB in all" if all_bytes else ""
        parts.append(f"Its states take {token_bytes:,} more bytes for each token of the test split{in_all}.")
    if names_shipped(incumbent.name):
        parts.append(f"--set head.kind={incumbent.name} fine-tunes it.")
    return [Finding("incumbent", "info", " ".join(parts), fix)]


@waiting("`plan` to finish")
def plan(
    recipe: Location | None = None,
    *,
    traffic: Locations = (),
    out: Location = ".",
    sample: int = 0,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Without `traffic`, only the target's config is read.

    Replies are taken to run to their token limit, unless `sample` has the target answer that many requests.
    """
    settings = with_origin(resolve(recipe, options))
    target, folder = sampled_target(settings, target_of(settings)), Path(out).expanduser().resolve()
    vllm = serving_vllm(settings)
    designed = spec = design_head(settings.head, target, vllm)
    workload, check, ranks = None, None, rank_count(settings)
    if listed(traffic):
        with open_traffic(listed(traffic), settings.traffic, hold_out=True) as found:
            workload, spec, check = _size_up(found, max(sample, 0), settings, target, spec)
    incumbent = run_incumbent(settings, target, vllm, spec, config_only=True)
    further = further_layers(incumbent, spec)
    obstacle = extraction_obstacle(settings, target, further)
    token_bytes, all_bytes = estimate.incumbent_bytes(settings, workload, replace(spec, aux_layers=further))
    branch_tokens = estimate.branch_tokens(settings, spec, workload) if workload else 0
    disk = (
        all_bytes
        + branch_tokens * estimate.reply_token_bytes(settings, spec) * (settings.store.max_gb is None)
        + estimate.weights_bytes(settings, spec, target)
        + (estimate.data_bytes(settings, workload, spec) if workload else 0)
    )
    estimates: dict[str, Any] = {
        "parameters": sum(parameter.numel() for parameter in meta_head(spec).parameters()),
        "bytes_per_token": estimate.aux_bytes(settings, spec) + 2 * spec.target_hidden_size,
        "incumbent_bytes_per_token": token_bytes,
        "incumbent_bytes": all_bytes,
        "disk_bytes": disk,
        "ranks": ranks,
        "memory_bytes_per_gpu": estimate.memory_bytes(settings, spec, workload, ranks, on_gpu=True),
        "memory_bytes_per_rank_here": estimate.memory_bytes(
            settings, spec, workload, ranks, torch.cuda.is_available()
        ),
    }
    if workload:
        counts = "requests", "prompt_tokens", "distinct_prompt_tokens", "longest_prompt", "reply_tokens"
        estimates |= {key: getattr(workload, key) for key in counts}
        estimates["branch_tokens"] = (
            branch_tokens if sample > 0 else estimate.most_branch_tokens(settings, spec, workload)
        )
        estimates |= {"steps": estimate.steps(settings, spec, workload)[0], "replies_measured": sample > 0}
    findings = (
        engine_findings(spec, target, vllm=vllm)
        + command_findings(settings, target, spec, vllm=vllm)
        + capacity.disk_findings(disk, folder)
        + capacity.memory_findings(settings, spec, workload)
        + (idle_findings(settings, spec, workload.examples) if workload else [])
        + prompt_findings(check)
        + kind_of(spec).place_findings(head := Repository(str(folder / "head")), vllm)
        + _incumbent_findings(incumbent, obstacle, token_bytes, all_bytes)
    )
    return {
        "head_config": HeadConfig.for_target(designed, target).as_json(),
        "aux_layers": list(spec.aux_layers),
        "kind": spec.kind,
        "rope": spec.rope.parameters(),
        "context": spec.max_position_embeddings,
        "incumbent": incumbent and incumbent.name,
        "vllm_version": vllm.version,
        "estimates": estimates,
        "prompt_check": check,
        "extraction_command": extraction_line(
            settings, target, spec.aux_layers + (() if obstacle else further)
        ),
        "serve_command": serve_command(settings, target, head, spec),
        # Nothing has failed yet, so `plan` only warns.
        "findings": [
            asdict(replace(f, severity="warning") if f.severity == "error" else f) for f in findings
        ],
    }
