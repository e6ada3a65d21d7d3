"""Run under the speculators package's own Python: make a head there, load ours, and save both heads' logits."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig

target, folder = sys.argv[1], Path(sys.argv[2])
inputs = load_file(folder / "inputs.safetensors")


@torch.no_grad()
def logits(model):
    steps = []
    model.lm_head.register_forward_hook(lambda module, arguments, out: steps.append(out[0]))
    rows = len(inputs["aux"])
    documents, positions = torch.zeros(1, rows, dtype=torch.long), torch.arange(rows)[None]
    model.eval()(
        inputs["aux"][None], inputs["tokens"][None, 1:], documents, position_ids=positions, ttt_steps=3
    )
    return torch.stack(steps)


torch.manual_seed(0)
config = AutoConfig.from_pretrained(target)
config.num_hidden_layers = 1
kept = torch.randperm(config.vocab_size)[:90].sort().values
theirs = Eagle3DraftModel.from_training_args(
    config,
    t2d=torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, kept, True),
    d2t=kept - torch.arange(90),
    draft_vocab_size=90,
    verifier_name_or_path=target,
    target_layer_ids=[2, 3, 6],
    norm_before_residual=True,
    norm_before_fc=True,
    norm_output=True,
    ttt_steps=3,
    draft_attn_impl="sdpa",
)
for name, parameter in theirs.named_parameters():
    if "embed_tokens" not in name:
        parameter.data += 0.1 * torch.randn_like(parameter)
theirs.save_pretrained(folder / "theirs")

ours_config = Eagle3DraftModel.config_class.from_pretrained(folder / "ours")
ours_config.transformer_layer_config._attn_implementation = "sdpa"
ours = Eagle3DraftModel.from_pretrained(str(folder / "ours"), config=ours_config, dtype=torch.float32)
save_file({"theirs": logits(theirs), "ours": logits(ours)}, folder / "logits.safetensors")
