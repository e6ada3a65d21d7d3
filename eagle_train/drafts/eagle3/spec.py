"""All that defines an EAGLE-3 head, apart from its weights."""

from dataclasses import dataclass

from eagle_train.drafts.base import HeadSpec

NORM_OPTIONS = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
EXTRA_NORMS = 22
"""The first release of vLLM with `fc_norm`, `norm_output` and any number of aux layers."""


@dataclass(frozen=True)
class Eagle3Spec(HeadSpec):
    kind = "eagle3"

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
