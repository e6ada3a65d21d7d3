"""`generate`: answer prompts by speculative decoding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, get_args

from eagle_train.acceptance import Acceptance
from eagle_train.drafts.folder import read_head
from eagle_train.errors import InputError
from eagle_train.progress import waiting
from eagle_train.recipe.options import Location, Options, resolve
from eagle_train.records import Request, Skip
from eagle_train.runtime.speculate import Drafting, Generation, Rule, speculate
from eagle_train.target.model import TargetModel
from eagle_train.target.sampling import greedy_defaults
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.target.tokenizer import GrowingText, Tokenizer
from eagle_train.teacher.jobs import Job, JobMaker

BATCH = 16
LARGEST_TREE = 256


def _check(how: Drafting, prompts: Sequence[str]) -> None:
    if not prompts:
        raise InputError("No prompt was given", "Pass --prompt TEXT.")
    if how.rule not in get_args(Rule):
        raise InputError(f"There is no rule {how.rule!r}", "Use greedy or probabilistic.")
    if how.tree is not None and not 1 <= how.tree <= LARGEST_TREE:
        raise InputError(f"A tree cannot have {how.tree} drafts", f"Give --tree from 1 to {LARGEST_TREE}.")
    if how.tree and how.rule == "probabilistic":
        raise InputError("The probabilistic rule is for a chain", "Leave out --tree or --rule.")


def _generation(jobs: JobMaker, index: int, prompt: str) -> Generation:
    job = jobs.plan(Request(str(index), "", [{"role": "user", "content": prompt}]))
    if isinstance(job, Skip):
        raise InputError(f"Prompt {index + 1} cannot be used: {job.reason}", "Give another.")
    assert isinstance(job, Job)
    return Generation(job.prompt, replace(job.sampling, max_tokens=job.max_tokens, seed=job.seed))


@waiting("`generate` to finish")
def generate(
    head: Location,
    *,
    prompt: str | Sequence[str],
    tree: int | None = None,
    rule: Rule = "greedy",
    on_text: Callable[[int, str], None] | None = None,
    recipe: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """The target's `replies` to users' messages, drafted by `head`. `text` and `token_ids` are the first's.

    `on_text` gets a prompt's index and each new piece of its reply, as the target accepts it.
    """
    settings, prompts = resolve(recipe, options), [prompt] if isinstance(prompt, str) else list(prompt)
    _check(how := Drafting(settings.eval.k, tree, rule), prompts)
    target = target_of(settings)
    tensors = read_tensors(target)
    stored = read_head(head, tensors)
    tokenizer = Tokenizer(target, settings.target.trust_remote_code)
    defaults = replace(target, sampling=greedy_defaults(target.generation_config))
    jobs = JobMaker(tokenizer, settings.generate, defaults, target.context)
    made = [_generation(jobs, index, text) for index, text in enumerate(prompts)]
    model = TargetModel(target, settings.target, stored.config.spec.aux_layers)
    network = stored.build(tensors).to(model.device, model.dtype)
    texts = [GrowingText(tokenizer.decode) for _ in made]

    def send(indices: range, *, whole: bool = False) -> None:
        for index in indices:
            if on_text and (piece := texts[index].more(made[index].reply, whole=whole)):
                on_text(index, piece)

    ends = partial(tokenizer.ends_reply, stop=None)
    for first in range(0, len(made), BATCH):
        indices = range(first, min(first + BATCH, len(made)))
        speculate(model, network, [made[index] for index in indices], how, ends, partial(send, indices))
        send(indices, whole=True)
    replies = [{"text": tokenizer.decode(each.reply), "token_ids": each.reply} for each in made]
    accepted = Acceptance.of((count for each in made for count in each.rounds), how.k)
    return replies[0] | {"replies": replies} | accepted.figures()
