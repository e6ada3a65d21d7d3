"""A block draft's tensors, as its files name and hold them."""

from pathlib import Path

import torch
from torch import Tensor

from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.layouts import plainly_named
from eagle_train.errors import HeadError

MASK, MASK_FILE = "mask_embedding", "mask_embedding.pt"
IN_K3 = {
    "fc.weight": "context_proj.weight",
    "hidden_norm.weight": "context_norm.weight",
    "norm.weight": "final_norm.weight",
}
OURS = {theirs: ours for ours, theirs in IN_K3.items()}


def from_file(spec: BlockSpec, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without those that vLLM skips."""
    skipped = ("confidence_head.",) * (not spec.enable_confidence_head)
    skipped += ("embed_tokens.", "lm_head.") * spec.latent
    named = plainly_named(tensors)
    return {OURS.get(name, name): x for name, x in named.items() if not name.startswith(skipped)}


def to_file(spec: BlockSpec, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    names = IN_K3 if spec.latent else {}
    return {names.get(name, name): x for name, x in weights.items() if name != MASK}


def read_mask(spec: BlockSpec, path: Path) -> Tensor:
    fix = "Get the head again, with the config.json that belongs to it."
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise HeadError(f"{path} is damaged, or holds more than weights", fix, "bad_tensor") from error
    saved = saved if isinstance(saved, dict) else {"embedding": saved}
    if not isinstance(row := saved.get("embedding"), Tensor) or saved.get("per_position"):
        raise HeadError(f"{path} does not hold one embedding for every slot", fix, "bad_tensor")
    if saved.get("mask_token_id", spec.mask_token_id) != spec.mask_token_id:
        raise HeadError(f"{path} is for another mask_token_id than {spec.mask_token_id}", fix, "bad_tensor")
    return row.detach().flatten()


def write_mask(spec: BlockSpec, row: Tensor, path: Path) -> None:
    """In the form that both engines read."""
    torch.save({"mask_token_id": spec.mask_token_id, "embedding": row.clone()}, path)
