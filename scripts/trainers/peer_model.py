"""speculators' model and its inputs, with that package's defaults. Its packs are not padded, which favours it."""

import torch
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig


def build(target: str, layers: list[int], draft_ids: torch.Tensor, steps: int) -> Eagle3DraftModel:
    config = AutoConfig.from_pretrained(target)
    config.num_hidden_layers, config.tie_word_embeddings = 1, False
    model = Eagle3DraftModel.from_training_args(
        config,
        t2d=torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, draft_ids, True),
        d2t=draft_ids - torch.arange(len(draft_ids)),
        draft_vocab_size=len(draft_ids),
        verifier_name_or_path=target,
        target_layer_ids=layers,
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
        ttt_steps=steps,
        draft_attn_impl="sdpa",
    )
    assert not model.lm_head.weight.requires_grad and not model.embed_tokens.weight.requires_grad
    return model.float()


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
