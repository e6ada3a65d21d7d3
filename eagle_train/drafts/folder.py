"""Read a head folder from any trainer, and write one that both engines load."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle_train.drafts.base import Head, HeadSpec
from eagle_train.drafts.config import HeadConfig, locate, read_head_config
from eagle_train.drafts.interface import Layout, Output, Shipped
from eagle_train.drafts.kinds import kind_of, meta_head
from eagle_train.errors import HeadError
from eagle_train.files import atomic, write_json
from eagle_train.progress import log
from eagle_train.recipe.vllm import RECENT, Vllm
from eagle_train.records import Finding
from eagle_train.target.repository import Repository
from eagle_train.target.tensors import TargetTensors, is_copy
from eagle_train.target.weights import Weights

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
VALUES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class StoredHead:
    config: HeadConfig
    weights: dict[str, Tensor]
    draft_ids: Tensor
    own_embedding: Tensor | None = None
    """Only where it is not the target's."""
    borrows_output: bool = False
    """The output layer is the target's, and the file leaves it out. Read without a target, so does `weights`."""
    stored: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors that it was read from, if it is to be written in their form."""
    trained: frozenset[str] = frozenset()
    """The weights that have changed since."""

    @property
    def dtype(self) -> torch.dtype:
        """That of its first matrix, by name. A single row may be kept more precisely."""
        matrices = (name for name, weight in self.weights.items() if weight.dim() == 2 and len(weight) > 1)
        return self.weights[min(matrices)].dtype

    def changed(self, **config: Any) -> "StoredHead":
        return replace(self, config=replace(self.config, **config))

    def with_weights(self, weights: Mapping[str, Tensor]) -> "StoredHead":
        """These in place of its own, and in its type."""
        return replace(
            self,
            weights=self.weights | {name: value.to(self.dtype) for name, value in weights.items()},
            borrows_output=self.borrows_output and OUTPUT not in weights,
            trained=self.trained.union(weights),
        )

    def borrowing(self, target: TargetTensors) -> "StoredHead":
        """With the target's output layer in place of a copy of it, if the engines can borrow that."""
        spec = self.config.spec
        if kind_of(spec).output(spec) is Output.OWN or not is_copy(self.weights[OUTPUT], target.lm_head):
            return self
        return replace(self, weights=self.weights | {OUTPUT: target.lm_head}, borrows_output=True)

    def build(self, target: TargetTensors, frozen: Mapping[str, torch.dtype] | None = None) -> Head:
        """In float32, with its own copy of the weights. Those in `frozen` get that type, and need no copy."""
        frozen = frozen or {}
        weights = {
            name: value.to(frozen.get(name, torch.float32), copy=name not in frozen)
            for name, value in self.weights.items()
        }
        embedding = target.embedding if self.own_embedding is None else self.own_embedding
        return kind_of(self.config.spec).head.around(self.config.spec, weights, embedding, self.draft_ids)

    def write(self, folder: Path, layout: Layout = "flat") -> None:
        spec, kind = self.config.spec, kind_of(self.config.spec)
        config = self.config.as_json(layout) | {"dtype": str(self.dtype).removeprefix("torch.")}
        weights = {
            name: value.detach().cpu().contiguous()
            for name, value in self.weights.items()
            if not (name == OUTPUT and self.borrows_output)
        }
        if isinstance(kind, Shipped):
            tensors = kind.write_over(spec, self.stored, {name: weights[name] for name in self.trained})
        else:
            tensors = kind.write_weights(spec, weights, layout)
        if spec.draft_vocab_size < spec.vocab_size:
            tensors["d2t"] = self.draft_ids - torch.arange(spec.draft_vocab_size)
            tensors["t2d"] = torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill(
                0, self.draft_ids, True
            )
        if self.own_embedding is not None:
            tensors[EMBEDDING] = self.own_embedding.contiguous()
        with atomic(folder) as partial:
            partial.mkdir()
            write_json(partial / "config.json", config)
            save_file(tensors, partial / "model.safetensors", {"format": "pt"})
            # safetensors makes its files owner-only, and the server often runs as another user.
            (partial / "model.safetensors").chmod((partial / "config.json").stat().st_mode)
            for file, name in kind.side_files.items():
                if name in weights:
                    kind.write_side_file(spec, weights[name], partial / file)


def _draft_ids(offsets: Tensor | None, kept: Tensor | None, spec: HeadSpec, where: str) -> Tensor:
    rows = torch.arange(spec.draft_vocab_size)
    full = spec.draft_vocab_size == spec.vocab_size
    if offsets is None and not full:
        raise HeadError(
            f"{where} has a reduced vocabulary and no d2t map", "Export it again with its map.", "vocab_map"
        )
    ids = rows if offsets is None else rows + offsets.long() if offsets.shape == rows.shape else None
    if (
        ids is None
        or ids.min() < 0
        or ids.max() >= spec.vocab_size
        or len(ids.unique()) < len(ids)
        or (full and not ids.equal(rows))
    ):
        raise HeadError(
            f"{where}: d2t does not map {len(rows)} rows to distinct tokens",
            "It must hold offsets: target id minus row.",
            "vocab_map",
        )
    if (
        kept is not None
        and kept.shape == (spec.vocab_size,)
        and kept.sum() == len(ids)
        and not kept[ids].all()
    ):
        raise HeadError(
            f"{where}: d2t and t2d name different tokens",
            "Export it again with the map from its training.",
            "vocab_map",
        )
    return ids


def _own_embedding(
    embedding: Tensor | None, spec: HeadSpec, target: TargetTensors | None, where: str
) -> Tensor | None:
    if spec.hidden_size != spec.target_hidden_size:
        if embedding is None:
            raise HeadError(
                f"{where} is not as wide as its target, and has no embedding",
                "Export it again with one.",
                "missing_tensor",
            )
        return embedding
    if embedding is None or target is None:
        return embedding
    if is_copy(embedding, target.embedding):
        return None
    log.warning(
        "%s holds an embedding that is not the target's. vLLM and eagle-train use it; SGLang does not.", where
    )
    return embedding


def _check(weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], where: str) -> None:
    fix = "Get the head again, with the config.json that belongs to it."
    for name, shape in shapes.items():
        if name not in weights:
            raise HeadError(
                f"{where} lacks the tensor {name}, which an engine would leave random", fix, "missing_tensor"
            )
        if weights[name].shape != shape:
            raise HeadError(
                f"{where}: {name} is {list(weights[name].shape)}, and its config implies {list(shape)}",
                fix,
                "bad_tensor",
            )
        parts = weights[name].flatten().split(VALUES_AT_ONCE)
        if not weights[name].is_floating_point() or not all(part.float().isfinite().all() for part in parts):
            raise HeadError(
                f"{where}: {name} is quantized, or holds values that are not finite", fix, "bad_tensor"
            )
    if unknown := sorted(set(weights) - set(shapes)):
        raise HeadError(
            f"{where} holds the tensor {unknown[0]}, for which its config has no place", fix, "bad_tensor"
        )


def read_head(
    source: str | Path | Repository,
    target: TargetTensors | None,
    config: HeadConfig | None = None,
    vllm: Vllm = RECENT,
) -> StoredHead:
    config = config or read_head_config(source, target.spec if target else None, vllm)
    spec, repository = config.spec, locate(source, target.spec if target else None)
    kind, where = kind_of(spec), f"The head {repository}"
    files = Weights(repository, every_file=isinstance(kind, Shipped))
    used = {name: files[name] for name in files if kind.takes(spec, name)}
    weights = kind.read_weights(spec, used, where)
    if kind.final_norm and target:
        weights[kind.final_norm] = target.stored_norm
    for file, name in kind.side_files.items():
        if path := repository.find(file):
            weights[name] = kind.read_side_file(spec, path)
    borrows = OUTPUT not in weights and kind.output(spec) is not Output.OWN
    if OUTPUT not in weights and target and spec.draft_vocab_size == spec.vocab_size:
        weights[OUTPUT] = target.lm_head
    draft_ids = _draft_ids(weights.pop("d2t", None), weights.pop("t2d", None), spec, where)
    network = meta_head(spec)
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    if target is None:
        shapes = {name: shapes[name] for name in shapes if name not in (kind.final_norm, borrows and OUTPUT)}
    _check(weights, shapes | ({EMBEDDING: network.embedding.shape} if EMBEDDING in weights else {}), where)
    embedding = _own_embedding(weights.pop(EMBEDDING, None), spec, target, where)
    head = StoredHead(
        config, weights, draft_ids, embedding, borrows, used if isinstance(kind, Shipped) else {}
    )
    return head.borrowing(target) if target else head


def weight_findings(stored: StoredHead, tensors: TargetTensors) -> list[Finding]:
    findings = []
    if stored.config.target_digest not in (None, tensors.digest):
        message = f"The head was trained on a checkpoint with other weights than {tensors.spec.repository}."
        findings.append(
            Finding("wrong_target", "warning", message, "Continue it on this target, with --init.")
        )
    if stored.own_embedding is not None and stored.config.spec.hidden_size == tensors.spec.hidden_size:
        message = "The head holds an embedding that is not the target's. vLLM uses it; SGLang does not."
        findings.append(
            Finding("embedding", "warning", message, "Remove it, unless the head was trained with it.")
        )
    if (
        kind_of(stored.config.spec).output(stored.config.spec) is Output.BORROWED
        and not stored.borrows_output
    ):
        message = "The head holds an output layer that is not the target's. vLLM uses it; SGLang does not."
        findings.append(Finding("embedding", "warning", message, "Serve this head with vLLM."))
    return findings
