"""An MTP layer as a head: its arithmetic around the layer, what training may change, and its costs."""

from torch import Tensor, nn

from eagle_train.drafts.attention import entry_weights
from eagle_train.drafts.base import NORM_BYTES, RowFlops
from eagle_train.drafts.mtp.layer import Layer, norm
from eagle_train.drafts.mtp.spec import MtpSpec
from eagle_train.drafts.packing import BatchShape
from eagle_train.drafts.steps.flops import row_flops, weights_in
from eagle_train.drafts.steps.head import StepHead
from eagle_train.drafts.steps.memory import RowBytes, step_bytes
from eagle_train.ops.linear import Linear
from eagle_train.records import Hyperparameters

FINAL_NORM = "final_norm.weight"
"""The target's own. The layer reads its output, and the stored state is its input."""
ROUTED = "layer.mtp_block.mlp.experts.", "layer.mtp_block.mlp.gate."


class MtpHead(StepHead):
    spec: MtpSpec

    def __init__(self, spec: MtpSpec, embedding: Tensor, draft_ids: Tensor) -> None:
        super().__init__(spec, embedding, draft_ids)
        self.final_norm, self.layer, self.norm = norm(spec), Layer(spec), norm(spec)
        self.lm_head = Linear(spec.hidden_size, spec.vocab_size, bias=False)
        self.stack = [self.layer]

    def fuse(self, aux: Tensor) -> Tensor:
        return self.final_norm(aux.to(self.lm_head.weight.dtype))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds = super().embed(tokens, positions)
        return embeds if self.spec.family.qwen else embeds * (positions > 0)[:, None]

    def outputs(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(residual)
        return normed, normed if self.spec.normed_feedback else residual

    def trained(self, hyper: Hyperparameters) -> dict[str, nn.Parameter]:
        frozen = (FINAL_NORM, *ROUTED) if hyper.freeze_experts else FINAL_NORM
        return {
            name: weight for name, weight in super().trained(hyper).items() if not name.startswith(frozen)
        }

    def _experts(self) -> tuple[int, int]:
        """The routed experts' weights, and those of them that one row meets."""
        mlp = self.layer.mtp_block.mlp
        if not hasattr(mlp, "experts"):
            return 0, 0
        return weights_in(mlp.experts), weights_in(mlp.experts) // len(mlp.gate.weight) * self._chosen

    @property
    def _chosen(self) -> int:
        return self.spec.text.get("num_experts_per_tok") or 0

    def weights_read(self, k: int) -> int:
        experts, met = self._experts()
        return k * (weights_in(self) - experts + met)

    def step_bytes(self, hyper: Hyperparameters, shape: BatchShape, size: int, on_gpu: bool) -> float:
        width, (experts, met), block = self.spec.hidden_size, self._experts(), self.layer.mtp_block
        (heads, key_width), (key_heads, _), _ = self.spec.attention_shapes
        inner = (weights_in(block.mlp) - experts + met) / (3 * width)
        head_norms = 0 if self.spec.latent else NORM_BYTES * key_width
        own = RowBytes(
            fusing=size * width,
            entering=(3 * NORM_BYTES + 3 * size) * width + head_norms * key_heads,
            finishing=(NORM_BYTES + size) * width
            + (head_norms + 2 * size * key_width * self.layer.gated) * heads
            + 4 * size * inner
            # Each chosen expert's copy of the row, and its answer.
            + size * width * self._chosen * (2 - hyper.freeze_experts),
        )
        return step_bytes(self, own, weights_in(self.layer.eh_proj), hyper, shape, size, on_gpu)

    def row_flops(self, hyper: Hyperparameters) -> RowFlops:
        experts, met = self._experts()
        every_row = weights_in(self.layer.eh_proj) + entry_weights(self.layer.mtp_block.self_attn)
        step = weights_in(self.layer) - experts + met * (2 / 3 if hyper.freeze_experts else 1)
        return row_flops(self, hyper, every_row, hyper.unroll * step)
