"""speculators' side of `bench_train.py`, run in its own environment. Its packs are not padded, which favours it."""

import torch
from speculators.losses import resolve_loss_config
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig
from worker import LAYERS, TARGET, samples_of, serve


def build(vocabulary: int, steps: int) -> Eagle3DraftModel:
    config = AutoConfig.from_pretrained(TARGET)
    config.num_hidden_layers, config.tie_word_embeddings = 1, False
    return Eagle3DraftModel.from_training_args(
        config,
        t2d=torch.arange(config.vocab_size) < vocabulary,
        d2t=torch.zeros(vocabulary, dtype=torch.long),
        draft_vocab_size=vocabulary,
        verifier_name_or_path=TARGET,
        target_layer_ids=LAYERS,
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
        ttt_steps=steps,
        draft_attn_impl="sdpa",
    ).float()


def inputs(members: list[dict]) -> dict[str, torch.Tensor]:
    rows = [torch.arange(1, len(sample["tokens"])) for sample in members]
    columns = {
        "hidden_states": [sample["aux"][:-1].float() for sample in members],
        "input_ids": [sample["tokens"][1:] for sample in members],
        "verifier_last_hidden_states": [sample["final"][1:].float() for sample in members],
        "loss_mask": [own >= sample["prompt"] for own, sample in zip(rows, members, strict=True)],
        "document_ids": [torch.full_like(own, index) for index, own in enumerate(rows)],
        "position_ids": rows,
    }
    return {name: torch.cat(parts)[None] for name, parts in columns.items()}


def prepare(shape: dict):
    model, samples = build(shape["vocabulary"], shape["steps"]), samples_of(shape)
    assert not model.lm_head.weight.requires_grad and not model.embed_tokens.weight.requires_grad
    loss = resolve_loss_config("kl_div", "eager")

    def step(pack: int) -> None:
        model.zero_grad()
        count = max(1, pack // len(samples[0]["tokens"]))
        for first in range(0, len(samples), count):
            model(**inputs(samples[first : first + count]), ttt_steps=shape["steps"], loss_config=loss)[
                1
            ].backward()

    return step


serve(prepare)
