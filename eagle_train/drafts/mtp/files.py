"""An MTP layer's tensors, in the target's checkpoint or in a folder of their own.

vLLM builds the layer as the target is quantized, whatever the draft's config says. So the folder has the
checkpoint's very tensors, and training changes only their values.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from eagle_train.drafts.mtp.head import FINAL_NORM, MtpHead
from eagle_train.drafts.mtp.spec import MtpSpec
from eagle_train.errors import HeadError
from eagle_train.target.quantized import matrix_key, read_matrix, rewritten

SHARED = "embed_tokens.", "lm_head."
"""vLLM looks for these beside the layer. It then uses the target's, except for the embedding on a pipeline."""


def is_own(spec: MtpSpec, key: str) -> bool:
    return key.startswith(
        tuple(f"{stem.format(L=spec.aux_layers[0])}." for stem in spec.family.names.values())
    )


def belongs(spec: MtpSpec, key: str) -> bool:
    return is_own(spec, key) or any(part in key for part in SHARED)


def _places(key: str, shape: torch.Size, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Any]]:
    """The stored tensors that make up a parameter, each with its index there. transformers stacks the experts."""
    if len(shape) < 3 or key in stored:
        yield key, ...
        return
    experts, _, joined = key.rpartition(".")
    halves = ["gate_proj", "up_proj"] if joined == "gate_up_proj" else [joined]
    rows = shape[1] // len(halves)
    for expert in range(shape[0]):
        for at, half in enumerate(halves):
            yield f"{experts}.{expert}.{half}.weight", (expert, slice(at * rows, (at + 1) * rows))


def _read(stored: Mapping[str, Tensor], key: str, shape: torch.Size, where: str) -> Tensor:
    stem, fix = key.removesuffix(".weight"), "Get it again, with the config.json that belongs to it."
    if key not in stored and not matrix_key(stored, stem):
        raise HeadError(f"{where} lacks the tensor {key} of its MTP layer", fix, "missing_tensor")
    tensor = read_matrix(stored, stem, shape[-1], where) if len(shape) == 2 else stored[key]
    if tensor.shape != shape:
        cause = f"{where}: {key} is {list(tensor.shape)}, and its config implies {list(shape)}"
        raise HeadError(cause, fix, "bad_tensor")
    return tensor


def read_weights(spec: MtpSpec, stored: Mapping[str, Tensor], where: str) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, like in MtpHead.on_meta(spec).state_dict().items():
        if name in (FINAL_NORM, "lm_head.weight"):
            continue
        for key, index in _places(spec.stored_name(name), like.shape, stored):
            part = _read(stored, key, like[index].shape, where)
            if index is ...:
                weights[name] = part
            else:
                if name not in weights:
                    weights[name] = part.new_empty(like.shape)
                weights[name][index] = part
    return weights


def write_over(
    spec: MtpSpec, stored: Mapping[str, Tensor], trained: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    tensors, generator = dict(stored), torch.Generator().manual_seed(0)
    for name in sorted(trained):
        for key, index in _places(spec.stored_name(name), trained[name].shape, stored):
            stem, part = key.removesuffix(".weight"), trained[name][index]
            tensors[matrix_key(stored, stem) or key] = rewritten(stored, stem, part, generator).clone()
    return tensors
