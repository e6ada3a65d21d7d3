"""Small random heads and samples."""

from dataclasses import replace

import torch

from eagle_train.drafts.eagle3.head import Eagle3Head
from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import Features, GroupedSpec, LatentSpec

SPEC = Eagle3Spec(
    hidden_size=16,
    intermediate_size=24,
    num_attention_heads=4,
    attention=GroupedSpec(2, 8),
    rope=RopeSpec(100.0),
    max_position_embeddings=512,
    vocab_size=40,
    draft_vocab_size=25,
    target_hidden_size=16,
    aux_layers=(2, 4, 5),
)
YARN = RopeSpec(100.0, "yarn", factor=8.0, original_max_position_embeddings=64, beta_fast=32.0, beta_slow=1.0)
LATENT = {"attention": LatentSpec(12, 10, 6, 4, 5), "rope": replace(YARN, mscale=1.0, mscale_all_dim=0.7)}


def random_head(spec=SPEC, dtype=torch.float64, head_class=Eagle3Head, **changes):
    spec = replace(spec, **changes)
    torch.manual_seed(0)
    ids = torch.randperm(spec.vocab_size)[: spec.draft_vocab_size].sort().values
    head = head_class(spec, torch.randn(spec.vocab_size, spec.hidden_size), ids).to(dtype)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return head


def output_layer(spec=SPEC):
    return torch.randn(
        spec.vocab_size, spec.target_hidden_size, generator=torch.Generator().manual_seed(1)
    ).double()


def sample(tokens, prompt_length, spec=SPEC, top=None, key=None):
    """As in a real target, a position's states depend on the tokens up to it and on nothing else.

    `top` gives a teacher of that many log-probabilities, in place of the final state.
    """
    seeds = [hash(tuple(tokens[: at + 1])) % 2**31 for at in range(len(tokens) - 1)]
    width = spec.aux_width + spec.target_hidden_size
    states = torch.stack(
        [torch.randn(width, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    )
    states = states.bfloat16().double()
    aux, final = states[:, : spec.aux_width], states[prompt_length - 1 :, spec.aux_width :]
    logits = final @ output_layer(spec).T
    best = logits.log_softmax(-1).topk(top or 1)
    head = (
        key or str(tokens),
        torch.tensor(tokens),
        prompt_length,
        aux.tensor_split(2),
        best.indices,
        best.values,
    )
    return Features(*head) if top else Features(*head, final, logits.logsumexp(-1))


def random_tokens(length, seed, spec=SPEC):
    return torch.randint(spec.vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
