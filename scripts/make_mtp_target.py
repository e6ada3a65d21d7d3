"""Give SmolLM2-135M an MTP layer, since no small model comes with one.

The model is rewritten as a Glm4MoeForCausalLM that computes the same, for which vLLM serves an MTP layer. That
class wants a layer of experts, so the last MLP becomes a shared expert beside routed ones that add nothing.
"""

import argparse
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import rms_norm

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.drafts.start import Regression, live_states, undoing
from eagle_train.files import atomic
from eagle_train.progress import show_messages
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.target.repository import Repository

SMALL = Repository("HuggingFaceTB/SmolLM2-135M-Instruct")
BESIDE = "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
EXPERTS, EXPERT_WIDTH, WIDTH = 4, 128, 576
LAST, MTP = "model.layers.29.", "model.layers.30."
PRETRAINING = {"train.learning_rate": 0.006, "train.freeze_experts": False, "train.eval_every": 10**6}


def as_glm(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key.endswith(("_size", "_heads", "_token_id"))}
    kept |= {
        key: config[key]
        for key in ("hidden_act", "max_position_embeddings", "num_hidden_layers", "rms_norm_eps")
    }
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"], "partial_rotary_factor": 1.0}
    return kept | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "attention_bias": False,
        "head_dim": 64,
        "use_qk_norm": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "partial_rotary_factor": 1.0,
        "rope_parameters": rope,
        "first_k_dense_replace": 29,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": EXPERT_WIDTH,
        "n_shared_experts": config["intermediate_size"] // EXPERT_WIDTH,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    }


def glm_weights() -> dict[str, Tensor]:
    mlp = f"{LAST}mlp."
    weights = load_file(SMALL.require("model.safetensors"))
    weights = {key.replace(mlp, f"{mlp}shared_experts."): value for key, value in weights.items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights[f"{mlp}gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    shapes = {"gate": (EXPERTS, WIDTH)}
    for expert in range(EXPERTS):
        shapes |= {f"experts.{expert}.{name}_proj": (EXPERT_WIDTH, WIDTH) for name in ("gate", "up")}
        shapes[f"experts.{expert}.down_proj"] = WIDTH, EXPERT_WIDTH
    return weights | {f"{mlp}{name}.weight": torch.zeros(shape).bfloat16() for name, shape in shapes.items()}


def first_layer(weights: dict[str, Tensor], run: StoredRun) -> dict[str, Tensor]:
    """Its decoder layer adds nothing yet, and its projection is a regression on the next final state."""
    torch.manual_seed(0)
    layer = {key.removeprefix(LAST): value.clone() for key, value in weights.items() if key.startswith(LAST)}
    for name, value in layer.items():
        if value.dim() == 2:
            value.uniform_(-1, 1).mul_(
                WIDTH**-0.5 * (not name.endswith(("o_proj.weight", "down_proj.weight")))
            )
        elif "norm" in name:
            value.fill_(1)
    regression, tensors = Regression(2 * WIDTH, WIDTH), run.tensors
    for sample in map(run.store.read, splits.keys(run, "train")):
        assert sample.final is not None
        parts = (
            tensors.embedding[sample.tokens[sample.prompt_length : -1]],
            tensors.normed(live_states(sample)),
        )
        inputs = [rms_norm(part.float(), [WIDTH], eps=tensors.spec.rms_norm_eps) for part in parts]
        regression.add(torch.cat(inputs, -1), sample.final[1:])
    layer["eh_proj.weight"] = (regression.solve() * undoing(tensors.norm)).T.bfloat16().contiguous()
    layer |= {f"{name}.weight": torch.ones(WIDTH).bfloat16() for name in ("enorm", "hnorm")}
    layer["shared_head.norm.weight"] = tensors.stored_norm.clone()
    return {MTP + name: value for name, value in layer.items()}


def save(folder: Path, weights: dict[str, Tensor]) -> None:
    with atomic(folder / "model.safetensors") as partial:
        save_file(weights, partial, {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="The model's new folder.")
    parser.add_argument("--traffic", action="append", required=True, help="What the layer is trained on.")
    parser.add_argument("--work", type=Path, required=True, help="A folder for the runs.")
    parser.add_argument("--epochs", type=int, default=2)
    given = parser.parse_args()
    show_messages(logging.INFO)
    given.target.mkdir(parents=True, exist_ok=True)
    for name in BESIDE:
        shutil.copyfile(SMALL.require(name), given.target / name)
    (given.target / "config.json").write_text(json.dumps(as_glm(SMALL.json("config.json")), indent=2))
    save(given.target, weights := glm_weights())

    states, trained, kind = given.work / "states", given.work / "trained", {"head.kind": "mtp"}
    eagle_train.capture(
        target=given.target, traffic=given.traffic, out=states, temperature=0, max_tokens=96, settings=kind
    )
    save(given.target, weights := weights | first_layer(weights, StoredRun.existing(states)))
    eagle_train.train(from_run=states, out=trained, epochs=given.epochs, settings=kind | PRETRAINING)
    save(given.target, weights | dict(read_head(trained / "head", None).stored))


if __name__ == "__main__":
    main()
