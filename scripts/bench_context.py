"""Time one training step of a SmolLM2-sized head on one long sample of synthetic states."""

import argparse
import json
import resource
import time
from dataclasses import fields

import torch

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.block.spec import DFlashSpec, DSparkSpec
from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.drafts.kinds import kind_of
from eagle_train.drafts.packing import pack
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import Features, GroupedSpec, Hyperparameters
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import HeadOptimizer, Partition

REPLY = 512
SPEC = Eagle3Spec(
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    attention=GroupedSpec(3, 64),
    rope=RopeSpec(1e5),
    max_position_embeddings=262_144,
    vocab_size=49_152,
    draft_vocab_size=4096,
    target_hidden_size=576,
    aux_layers=(2, 15, 27),
    fc_norm=True,
    norm_output=True,
)
BLOCK = {field.name: getattr(SPEC, field.name) for field in fields(HeadSpec)}
BLOCK |= {"attention": GroupedSpec(9, 64), "num_hidden_layers": 2, "mask_token_id": 0}
SPECS = {
    "eagle3": SPEC,
    "dflash": DFlashSpec(**BLOCK, block_size=8, sample_from_anchor=False),
    "dspark": DSparkSpec(
        **BLOCK,
        block_size=7,
        sample_from_anchor=True,
        markov_rank=256,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    ),
}


def synthetic(tokens: int, teacher: torch.Tensor) -> Features:
    ids, final = torch.randint(SPEC.draft_vocab_size, (tokens,)), torch.randn(REPLY, SPEC.hidden_size)
    aux = torch.empty(tokens - 1, SPEC.aux_width, dtype=torch.bfloat16).normal_()
    top, log_norm = torch.zeros(REPLY, 1), (final @ teacher.T).logsumexp(-1)
    return Features("", ids, tokens - REPLY, (aux,), top.long(), top, final.bfloat16(), log_norm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384, help=f"with a reply of {REPLY} among them")
    parser.add_argument("--kind", choices=SPECS, default="eagle3")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.tokens <= REPLY:
        parser.error(f"--tokens must be over {REPLY}")

    torch.manual_seed(0)
    method, teacher = Hyperparameters(), 0.1 * torch.randn(SPEC.draft_vocab_size, SPEC.hidden_size)
    spec = SPECS[arguments.kind]
    head = kind_of(spec).head(
        spec, torch.randn(SPEC.vocab_size, SPEC.hidden_size).bfloat16(), torch.arange(SPEC.draft_vocab_size)
    )
    objective = Objective(head, teacher, method)
    optimizer = HeadOptimizer(objective.trained(), objective.head.inner(), method, Partition())
    optimizer.schedule(1e-3, 1)
    samples = [synthetic(arguments.tokens, teacher)]

    started = time.perf_counter()
    batch = pack([samples.pop()])  # As in the loader, a sample is let go once it is packed.
    loss, _ = objective(batch)
    loss.backward()
    optimizer.step()
    result = {
        "kind": arguments.kind,
        "tokens": arguments.tokens,
        "seconds": round(time.perf_counter() - started, 2),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 3),
        "loss": loss.item() / (REPLY - 1),
    }
    print(
        json.dumps(result)
        if arguments.json
        else "\n".join(f"{key}: {value}" for key, value in result.items())
    )


if __name__ == "__main__":
    main()
