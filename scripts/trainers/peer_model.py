"""speculators' model and its inputs, with that package's defaults.

Its packs are not padded to a fixed length, nor its anchors to a fixed number, which favours it.
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch
from speculators import SpeculatorModel
from speculators.train.cli import create_transformer_layer_config
from speculators.train.config.schema import TrainConfig
from speculators.train.optimizers import build_optimizers
from speculators.train.utils import resolve_mask_token_id
from torch.nn.functional import pad

sys.path.append(str(Path(__file__).parents[2]))
from eagle_train.ops.linear import use_in
from eagle_train.training.optimizer import orthogonalised

ON_A_CPU = {"draft_attn_impl": "sdpa", "loss_implementation": "eager", "hidden_states_dtype": "float32"}


class Peer:
    def __init__(self, target: str, layers: list[int], draft_ids: torch.Tensor, settings: dict) -> None:
        """`settings` are flags of its trainer, and `num_key_value_heads`, which it takes from a config file."""
        given = {
            "verifier_name_or_path": target,
            "target_layer_ids": layers,
            "draft_vocab_size": len(draft_ids),
        }
        self.flags = flags = TrainConfig.from_flat(ON_A_CPU | given | settings).flatten()
        self.kind, self.dtype = flags["speculator_type"], getattr(torch, flags["hidden_states_dtype"])
        every_layer = list(range(flags["num_layers"]))
        config = create_transformer_layer_config(
            target, flags["num_layers"], flags["draft_arch"], None, flags["sliding_window"], every_layer
        )
        config.num_key_value_heads = settings.get("num_key_value_heads", config.num_key_value_heads)
        if self.kind != "eagle3":
            flags["mask_token_id"] = resolve_mask_token_id(target, config.vocab_size, flags["mask_token_id"])
        t2d = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, draft_ids, True)
        d2t = draft_ids - torch.arange(len(draft_ids))
        self.model = SpeculatorModel.registry[self.kind].from_training_args(config, t2d, d2t, **flags).float()
        assert (
            not self.model.lm_head.weight.requires_grad and not self.model.embed_tokens.weight.requires_grad
        )
        self.model.verifier_norm = torch.nn.Identity()  # The stored final states are already normed.
        self.options = self.model.get_trainer_kwargs(**flags)[0]
        if self.dtype == torch.float32:
            use_in(self.model)
        torch.optim._muon._zeropower_via_newtonschulz = lambda matrix, *_: orthogonalised(matrix)
        self.optimizers = build_optimizers(self.model, Namespace(**flags))

    def update(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()

    def backward(self, passes: list[list[dict]], anchors: int) -> None:
        """One step's gradient, in a pass over each list of samples. A block draft shares `anchors` among them."""
        sizes = torch.tensor([positions(members) for members in passes])
        counts = (sizes.cumsum(0) * anchors // sizes.sum()).diff(prepend=sizes.new_zeros(1))
        for members, count in zip(passes, counts.tolist(), strict=True):
            if count:
                (self.loss(members, count) * (count / anchors)).backward()

    def loss(self, members: list[dict], anchors: int) -> torch.Tensor:
        if self.kind == "eagle3":
            inputs, options = joined([shifted(sample) for sample in members], self.dtype), self.options
        else:
            rows = [unshifted(sample, self.model.config.sample_from_anchor) for sample in members]
            inputs = joined(
                rows, self.dtype, self.model.block_size
            )  # It draws none from a pack's last block.
            options = self.options | {"max_anchors": anchors}
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model(**inputs, **options)[1]


def packed(samples: list[dict], size: int) -> list[list[dict]]:
    """In order. A longer sample goes alone."""
    filled: list[list[dict]] = [[]]
    for sample in samples:
        if filled[-1] and sum(len(member["aux"]) - 1 for member in (*filled[-1], sample)) > size:
            filled.append([])
        filled[-1].append(sample)
    return filled


def positions(members: list[dict]) -> int:
    """The reply tokens that another follows. A round can start from each."""
    return sum(len(sample["tokens"]) - 1 - sample["prompt"] for sample in members)


def shifted(sample: dict) -> dict[str, torch.Tensor]:
    rows = torch.arange(1, len(sample["aux"]))
    return {
        "hidden_states": sample["aux"][:-1],
        "input_ids": sample["tokens"][1:-1],
        "verifier_last_hidden_states": sample["final"][1:],
        "loss_mask": rows >= sample["prompt"],
        "position_ids": rows,
    }


def unshifted(sample: dict, sample_from_anchor: bool) -> dict[str, torch.Tensor]:
    """Where a slot predicts its own position, the last token needs a row, whose states are never read."""
    last = int(not sample_from_anchor)
    rows = torch.arange(len(sample["aux"]) + last)
    return {
        "hidden_states": pad(sample["aux"], (0, 0, 0, last)),
        "input_ids": sample["tokens"][rows],
        "verifier_last_hidden_states": pad(sample["final"], (0, 0, 0, last)),
        "loss_mask": rows >= sample["prompt"],
        "position_ids": rows,
    }


def joined(members: list[dict], dtype: torch.dtype, padding: int = 0) -> dict[str, torch.Tensor]:
    documents = [torch.full_like(rows["input_ids"], index) for index, rows in enumerate(members)]
    inputs = {"document_ids": pad(torch.cat(documents), (0, padding), value=-1)[None]}
    for name, first in members[0].items():
        column = torch.cat([*(rows[name] for rows in members), first.new_zeros(padding, *first.shape[1:])])
        inputs[name] = (column.to(dtype) if column.is_floating_point() else column)[None]
    return inputs
