"""Run under the speculators package's own Python: make block drafts there, load ours, and save the logits of all."""

import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from speculators.models.dflash import core
from speculators.models.dspark.core import DSparkDraftModel
from transformers import AutoConfig, Qwen3Config

target, folder = sys.argv[1], Path(sys.argv[2])
inputs, base = load_file(folder / "inputs.safetensors"), AutoConfig.from_pretrained(target)
MODELS = {"dflash": core.DFlashDraftModel, "dspark": DSparkDraftModel}
FULL, SLIDING = "full_attention", "sliding_attention"
THEIRS = {
    "dflash-reduced": {"tokens": 90, "types": [FULL, FULL], "sliding_window_non_causal": True},
    "dflash-mixed": {"tokens": base.vocab_size, "types": [SLIDING, FULL]},
    "dspark-reduced": {"tokens": 90, "types": [SLIDING, SLIDING], "markov_rank": 8},
    "dspark-bonus": {
        "tokens": base.vocab_size,
        "types": [FULL, FULL],
        "markov_rank": 8,
        "sample_from_anchor": False,
    },
}


@torch.no_grad()
def outputs(model):
    """What its own forward pass hands to its loss, at the given anchors."""
    anchors, aux, dspark = inputs["anchors"], inputs["aux"][None], isinstance(model, DSparkDraftModel)
    rows = aux.shape[1]
    with (
        mock.patch.object(core, "select_anchors", return_value=(anchors, anchors > 0)),
        mock.patch.object(import_module(model.__module__), "compute_metrics", return_value=(0, {})) as loss,
    ):
        model.eval()(
            hidden_states=aux,
            input_ids=inputs["tokens"][None, :rows],
            loss_mask=torch.ones(1, rows),
            verifier_last_hidden_states=torch.zeros(1, rows, base.hidden_size),
            document_ids=torch.zeros(1, rows, dtype=torch.long),
            max_anchors=len(anchors),
        )
    logits, _, confidence, *_ = loss.call_args.args
    found = torch.cat([logits, confidence[..., None]], -1) if dspark else logits
    return found.view(len(anchors), model.block_size, -1)[
        :, int(not model.config.sample_from_anchor) :
    ].clone()


def made(kind, tokens, types, **options):
    config = Qwen3Config(
        vocab_size=base.vocab_size,
        hidden_size=base.hidden_size,
        intermediate_size=96,
        num_hidden_layers=len(types),
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        max_position_embeddings=base.max_position_embeddings,
        layer_types=types,
        use_sliding_window=SLIDING in types,
        # Longer than the input: the package measures it from the anchor, and vLLM from each slot.
        sliding_window=32,
    )
    kept, maps = torch.randperm(base.vocab_size)[:tokens].sort().values, {}
    if tokens < base.vocab_size:
        maps = {"t2d": torch.isin(torch.arange(base.vocab_size), kept), "d2t": kept - torch.arange(tokens)}
    model = MODELS[kind].from_training_args(
        config,
        **maps,
        **options,
        draft_vocab_size=tokens,
        verifier_name_or_path=target,
        target_layer_ids=[2, 3, base.num_hidden_layers],
        block_size=5,
        mask_token_id=7,
        draft_attn_impl="sdpa",
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


torch.manual_seed(0)
results = {}
for ours in sorted(folder.glob("ours-*")):
    model_class = MODELS[ours.name.split("-")[1]]
    config = model_class.config_class.from_pretrained(ours)
    config.transformer_layer_config._attn_implementation = "sdpa"
    results[ours.name] = outputs(model_class.from_pretrained(str(ours), config=config, dtype=torch.float32))
for name, options in THEIRS.items():
    model = made(name.split("-")[0], **options)
    model.save_pretrained(folder / name)
    results[name] = outputs(model)
save_file(results, folder / "logits.safetensors")
