"""`generate`: answer one prompt by speculative decoding."""

from dataclasses import replace
from typing import Any, Unpack

from eagle_train.errors import InputError
from eagle_train.formats.folder import read_head
from eagle_train.head.acceptance import Acceptance
from eagle_train.pipeline.options import Location, Options, resolve, target_of
from eagle_train.records import Request, Skip
from eagle_train.runtime.speculate import speculate
from eagle_train.target.model import TargetModel
from eagle_train.target.tensors import read_tensors
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.jobs import Job, Planner


def generate(
    head: Location, *, prompt: str, recipe: Location | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """The target's reply to `prompt` as a user's message, drafted by `head`."""
    settings = resolve(recipe, options)
    target, k = target_of(settings), settings.eval.k
    tensors = read_tensors(target)
    stored = read_head(head, tensors)
    tokenizer = Tokenizer(target, settings.target.trust_remote_code)
    request = Request("", "", [{"role": "user", "content": prompt}])
    job = Planner(tokenizer, settings.generate, target, target.context).plan(request)
    if isinstance(job, Skip):
        raise InputError(f"The prompt cannot be used: {job.reason}", "Give another.")
    assert isinstance(job, Job)
    model = TargetModel(target, settings.target, stored.config.spec.aux_layers)
    made = speculate(
        model,
        stored.build(tensors).to(model.device, model.dtype),
        job.prompt,
        replace(job.sampling, max_tokens=job.max_tokens, seed=job.seed),
        k,
        lambda reply: tokenizer.ends_reply(reply, None),
    )
    return {
        "text": tokenizer.decode(made.reply),
        "token_ids": made.reply,
        **Acceptance.of(made.rounds, k).figures(),
    }
