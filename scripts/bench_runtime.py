"""Time the runtime at batch 1 beside the same target without a draft, taking turns on the same greedy requests."""

import argparse
import json
import time
from collections import Counter, defaultdict

import torch
import transformers

from eagle_train.acceptance import Acceptance
from eagle_train.drafts.folder import read_head
from eagle_train.recipe.options import resolve
from eagle_train.records import Sampling
from eagle_train.runtime.speculate import Drafting, Generation, speculate
from eagle_train.target.model import CachedSequence, TargetModel
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.traffic import open_traffic


def undrafted(target: TargetModel, made: Generation) -> None:
    """The control. It has the runtime's model, cache and matrix product."""
    sequence, fed = CachedSequence(target), made.prompt
    while len(made.reply) < made.sampling.max_tokens and not set(made.reply[-1:]) & set(target.spec.stop_ids):
        made.reply += (fed := sequence.feed(fed).logits.argmax(-1).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("head")
    parser.add_argument("--traffic", required=True)
    parser.add_argument("--limit", type=int, default=20)
    parser.add_argument("--tree", type=int, default=10, help="the drafts in a tree")
    arguments = parser.parse_args()

    recipe = resolve(arguments.recipe, {"limit": arguments.limit})
    spec, k, most = target_of(recipe), recipe.eval.k, recipe.generate.max_tokens
    tensors, tokenizer = read_tensors(spec), Tokenizer(spec, recipe.target.trust_remote_code)
    stored = read_head(arguments.head, tensors)
    ours = TargetModel(spec, recipe.target, stored.config.spec.aux_layers)
    head = stored.build(tensors).to(ours.device, ours.dtype)
    plain = transformers.AutoModelForCausalLM.from_pretrained(spec.repository.name, dtype=ours.dtype).to(
        ours.device
    )
    with open_traffic([arguments.traffic], recipe.traffic, hold_out=False) as traffic:
        prompts = [tokenizer.chat(r.messages, r.tools, r.template_kwargs) for r in traffic.requests()]

    ways = {"transformers": None, "no draft": None, "chain": Drafting(k), "tree": Drafting(k, arguments.tree)}
    seconds, tokens, same, rounds = Counter(), Counter(), Counter(), defaultdict(list)
    for turn, prompt in enumerate([prompts[0], *prompts]):
        for name, how in ways.items():
            made, started = Generation(prompt, Sampling(max_tokens=most)), time.perf_counter()
            if how:
                speculate(ours, head, [made], how, lambda reply: reply[-1] in spec.stop_ids)
            elif name == "no draft":
                undrafted(ours, made)
            else:
                ids = plain.generate(
                    torch.tensor([prompt], device=ours.device), max_new_tokens=most, do_sample=False
                )
                made.reply = expected = ids[0, len(prompt) :].tolist()
            if turn:  # The first only warms up.
                seconds[name] += time.perf_counter() - started
                tokens[name] += len(made.reply)
                same[name] += made.reply == expected
                rounds[name] += made.rounds
    rates = {name: tokens[name] / seconds[name] for name in ways}
    result = {
        name: {
            "tokens_per_second": rates[name],
            "speedup": rates[name] / rates["no draft"],
            "acceptance_length": Acceptance.of(rounds[name], k).length,
            "same_replies": f"{same[name]} of {len(prompts)}",
        }
        for name in ways
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
