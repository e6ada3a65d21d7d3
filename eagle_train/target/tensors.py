"""The three tensors that training needs of the target: embedding, final norm and output layer."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import rms_norm

from eagle_train.errors import InputError
from eagle_train.files import digest
from eagle_train.ops.devices import gpu_is_full, own_device
from eagle_train.ops.linear import unrounded
from eagle_train.progress import log, waiting
from eagle_train.target.quantized import matrix_key, read_matrix
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.weights import Weights

NAMES = [
    ("model.embed_tokens", "model.norm", "lm_head"),
    ("language_model.model.embed_tokens", "language_model.model.norm", "language_model.lm_head"),
    ("model.language_model.embed_tokens", "model.language_model.norm", "lm_head"),
    ("language_model.embed_tokens", "language_model.norm", "language_model.lm_head"),
    ("model.text_model.embed_tokens", "model.text_model.norm", "lm_head"),
    ("text_model.model.embed_tokens", "text_model.model.norm", "text_model.lm_head"),
    ("thinker.model.embed_tokens", "thinker.model.norm", "thinker.lm_head"),
    ("backbone.embeddings", "backbone.norm_f", "lm_head"),
    ("language_model.backbone.embeddings", "language_model.backbone.norm_f", "language_model.lm_head"),
    ("model.embeddings", "model.norm_f", "lm_head"),
    ("model.embed_tokens", "model.final_layernorm", "lm_head"),
    ("model.embed_tokens", "model.embedding_norm", "lm_head"),
    ("model.embed_tokens", "model.final_norm", "lm_head"),
    ("model.word_embeddings", "model.norm", "lm_head"),
    ("model.tok_embeddings", "model.norm", "output"),
    ("transformer.wte", "transformer.ln_f", "lm_head"),
    ("transformer.word_embeddings", "transformer.ln_f", "lm_head"),
    ("tok_embeddings", "norm", "output"),
    ("embed_tokens", "norm", "lm_head"),
    ("embed", "norm", "head"),
]
"""Each family's names for the embedding, the final norm and the output layer."""
ROWS_AT_ONCE, TOKENS_AT_ONCE = 256, 8192
ROUNDING_MARGIN, FLOAT32_MARGIN = 0.25, 0.001
"""How far below the top logit a greedy token may lie, in standard deviations of the logits. Near-ties flip under
rounding, by well under these margins. Another model's token lies about 4 below."""


@dataclass(frozen=True)
class TargetTensors:
    spec: TargetSpec
    embedding: Tensor
    """[V, Ht]."""
    stored_norm: Tensor
    """[Ht], as the checkpoint has it."""
    lm_head: Tensor
    """[V, Ht], without the logit scale."""

    @property
    def norm(self) -> Tensor:
        return self.stored_norm.float() + self.spec.norm_offset

    @property
    def digest(self) -> str:
        """Tells checkpoints of one shape apart. Quantizing leaves the final norm, and so this, as it is."""
        return digest(self.stored_norm.bfloat16().tolist())[:16]

    def normed(self, residual: Tensor) -> Tensor:
        return rms_norm(residual.float(), self.norm.shape, self.norm, self.spec.rms_norm_eps)

    def output_rows(self, ids: Tensor | slice) -> Tensor:
        """float32 rows that turn a final state into logits."""
        return self.lm_head[ids].float() * self.spec.logit_scale

    def normaliser(self, final: Tensor, ids: Tensor, logprobs: Tensor) -> Tensor:
        """[G] from the top tokens' [G, 1] ids and log-probabilities. A target's own is of logits that it has rounded."""
        return (final.float() * self.output_rows(ids[:, 0])).sum(-1) - logprobs[:, 0]

    def logits(self, final: Tensor) -> Tensor:
        """For a check's few rows: on the CPU, and without a copy of the output layer."""
        parts = [unrounded(final, rows) for rows in self.lm_head.split(TOKENS_AT_ONCE)]
        return torch.cat(parts, -1) * self.spec.logit_scale

    @cached_property
    def _output(self) -> Tensor:
        device = own_device()
        return self.lm_head.float() if device.type == "cpu" else self.lm_head.to(device)

    def release(self) -> None:
        """Give up that copy of the output layer, until it is needed again."""
        vars(self).pop("_output", None)

    def _summarised(self, final: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        output, scale = self._output, self.spec.logit_scale
        parts = [
            summarise(unrounded(rows, output) * scale, count)
            for rows in final.to(output.device).split(ROWS_AT_ONCE)
        ]
        ids, logprobs, log_norm = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        return ids, logprobs, log_norm

    def summarise(self, final: Tensor, count: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The one pass over the whole vocabulary: top ids [G, count], their log-probabilities, log-normalisers [G]."""
        try:
            return self._summarised(final, count)
        except RuntimeError as error:
            if not gpu_is_full(error):
                raise
        log.warning("The GPU has no room for the target's output layer, so the CPU computes its logits.")
        vars(self)["_output"] = self.lm_head.float()
        return self._summarised(final, count)

    def save(self, path: Path) -> None:
        tensors = dict(zip(NAMES[0], (self.embedding, self.stored_norm, self.lm_head), strict=True))
        if self.lm_head is self.embedding:
            del tensors["lm_head"]
        save_file({f"{stem}.weight": value.contiguous() for stem, value in tensors.items()}, path)


def summarise(logits: Tensor, count: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits.float()
    top, ids = logits.max(-1, keepdim=True) if count == 1 else logits.topk(count)
    log_norm = logits.logsumexp(-1)
    return ids, top - log_norm[:, None], log_norm


def wrong_tokens(logits: Tensor, reply: list[int], margin: float = ROUNDING_MARGIN) -> list[bool]:
    """For each token of a greedy reply, whether the target's logits [G, V] rule it out."""
    logits = logits.float()
    shortfall = logits.amax(-1) - logits[range(len(reply)), reply]
    return (~(shortfall <= margin * logits.std(-1))).tolist()


@waiting("the target's embedding and output layer to be read")
def read_tensors(spec: TargetSpec, repository: Repository | None = None) -> TargetTensors:
    """From the target's checkpoint, or from a copy of the three in `repository`."""
    repository = repository or spec.repository
    weights, where = Weights(repository), str(repository)

    def find(stems: tuple[str, ...]) -> str | None:
        return next((s for s in stems if matrix_key(weights, s)), None)

    def read(stems: tuple[str, ...], *shape: int) -> Tensor:
        if (stem := find(stems)) is None:
            raise InputError(
                f"{where} has no {stems[0]}.weight under any known name",
                "Check that the checkpoint is complete.",
            )
        tensor = read_matrix(weights, stem, spec.hidden_size, where)
        if tensor.shape != shape or f"{stem}.bias" in weights:
            raise InputError(
                f"{where}: {stem} has the shape {list(tensor.shape)} or a bias, not a plain {list(shape)}",
                "Check that the config and the weights are of one model.",
            )
        return tensor

    embedding_stems, norm_stems, output_stems = zip(*NAMES, strict=True)
    embedding = read(embedding_stems, spec.vocab_size, spec.hidden_size)
    norm = read(norm_stems, spec.hidden_size)
    tied = spec.tied if len(spec.ties) == 1 else not find(output_stems)
    lm_head = embedding if tied else read(output_stems, spec.vocab_size, spec.hidden_size)
    return TargetTensors(spec, embedding, norm, lm_head)


def is_copy(ours: Tensor, theirs: Tensor) -> bool:
    """Up to the rounding of a 16-bit type."""
    return ours is theirs or (
        ours.shape == theirs.shape
        and all(
            torch.allclose(rows.float(), others.float(), rtol=0.01, atol=1e-6)
            for rows, others in zip(ours.split(4096), theirs.split(4096), strict=True)
        )
    )
