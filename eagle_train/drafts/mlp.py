"""The gated MLP of every kind's layers."""

from torch import Tensor, nn
from torch.nn.functional import silu

from eagle_train.drafts.base import HeadSpec
from eagle_train.ops.linear import Linear


class MLP(nn.Module):
    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.gate_proj = Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.up_proj = Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.down_proj = Linear(spec.intermediate_size, spec.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))
