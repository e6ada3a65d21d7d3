"""Edit head folders, and run them."""

import json

import torch
from safetensors.torch import load_file, save_file

from eagle_train.drafts.folder import read_head
from eagle_train.drafts.packing import pack
from eagle_train.drafts.steps.unroll import unroll
from eagle_train.ops.attention import tiled_attention
from eagle_train.records import Features
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors

_generator = torch.Generator().manual_seed(0)
TOKENS, AUX = torch.randint(300, (20,), generator=_generator), torch.randn(19, 192, generator=_generator)


def edited(head, folder, changes=None, edit_tensors=dict):
    """A copy with other config keys and tensors. A key set to ... is removed."""
    folder.mkdir()
    config = json.loads((head / "config.json").read_text()) | (changes or {})
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not ...})
    )
    save_file(edit_tensors(load_file(head / "model.safetensors")), folder / "model.safetensors")
    return folder


def without(*names):
    return lambda tensors: {name: value for name, value in tensors.items() if name not in names}


@torch.no_grad()
def head_logits(folder, target):
    """[3 steps, 16 rows, Vd] on TOKENS and AUX."""
    tensors = read_tensors(read_target(target))
    head = read_head(folder, tensors).build(tensors)
    batch = pack([Features("", TOKENS, 1, (AUX,), TOKENS[1:, None], torch.zeros(19, 1))])
    return head.lm_head(unroll(head, batch, 3, tiled_attention))[:, :16]
