"""Tiny random targets with an MTP layer, and a dense reference that runs transformers' whole decoder layer."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

LAYERS = 4
STOP_IDS = [2]
"""With more, some of these models would end every reply at once."""
SIZES = tiny.COMMON | {
    "eos_token_id": STOP_IDS,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = EXPERTS | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 2,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
"""The sizes for which vLLM has MLA kernels."""
HYBRID = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "glm4_moe": (
        "Glm4Moe",
        ROUTED | {"num_key_value_heads": 2, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "deepseek_v3": (
        "DeepseekV3",
        LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm_moe_dsa": ("GlmMoeDsa", LATENT | {"index_topk": 64, "index_n_heads": 2, "index_head_dim": 128}),
    "qwen3_next": ("Qwen3Next", HYBRID | SHARED_EXPERT),
    "qwen3_5": ("Qwen3_5", HYBRID | {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": ("Qwen3_5Moe", HYBRID | SHARED_EXPERT | {"mtp_num_hidden_layers": 1}),
}


def _names(family):
    """Where its checkpoints keep the embedding's norm, the state's, the projection, the last norm and the layer."""
    if family.startswith("qwen"):
        return "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0"
    stem = f"model.layers.{LAYERS}"
    return f"{stem}.enorm", f"{stem}.hnorm", f"{stem}.eh_proj", f"{stem}.shared_head.norm", stem


def _model(family, seed, **config):
    name, own = FAMILIES[family]
    model_class = getattr(transformers, f"{name}ForCausalLM")
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**json.loads(json.dumps(SIZES | own | config))))
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.copy_(8 + 0.1 * torch.randn_like(buffer))
    return model


def save_target(folder, family, **config):
    """The MTP layer is the last layer of a second random model, in the form in which transformers saves it."""
    donor = tiny.save_model(folder / "donor", _model(family, 1, **config))
    target = tiny.save_model(folder / "target", _model(family, 0, **config), STOP_IDS)
    *outer, stem = _names(family)
    tensors, width = load_file(target / "model.safetensors"), SIZES["hidden_size"]
    for key, value in load_file(donor / "model.safetensors").items():
        if f"layers.{LAYERS - 1}." in key:
            tensors[f"{stem}.{key.partition(f'layers.{LAYERS - 1}.')[2]}"] = value
    for name in outer:
        tensors[f"{name}.weight"] = (not family.startswith("qwen")) + 0.3 * torch.randn(width)
    tensors[f"{outer[2]}.weight"] = torch.randn(width, 2 * width) / width**0.5
    # Norms undo this scale. It gives those weights the size that they have in real layers, for which the rate is meant.
    for key in tensors:
        if key.startswith((stem, outer[2])) and key.endswith(
            ("fc.weight", "eh_proj.weight", "o_proj.weight", "down_proj.weight")
        ):
            tensors[key] = 0.05 * tensors[key]
    save_file(
        {key: value.clone() for key, value in tensors.items()}, target / "model.safetensors", {"format": "pt"}
    )
    return target


def change_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


class Dense:
    """Each draft from a whole pass over its sequence, with transformers' own attention, rope and masks."""

    def __init__(self, family, target, head=None, normed_feedback=True):
        self.model, self.qwen = tiny.load(target), family.startswith("qwen")
        self.normed_feedback, stored = normed_feedback, load_file((head or target) / "model.safetensors")
        *outer, stem = _names(family)
        self.enorm, self.hnorm, self.projection, self.norm = (stored[f"{name}.weight"] for name in outer)
        own = {key.removeprefix(f"{stem}."): x for key, x in stored.items() if key.startswith(f"{stem}.")}
        if "mlp.experts.0.up_proj.weight" in own:
            for name, halves in {
                "gate_up_proj": ("gate_proj", "up_proj"),
                "down_proj": ("down_proj",),
            }.items():
                each = [
                    torch.cat([own[f"mlp.experts.{e}.{half}.weight"] for half in halves]) for e in range(8)
                ]
                own[f"mlp.experts.{name}"] = torch.stack(each)
        # A model whose only layer is the MTP layer, and that has no final norm.
        self.inner = tiny.load(target).model
        layer = self.inner.layers[-1]
        layer.load_state_dict({name: own[name] for name in layer.state_dict()})
        self.inner.layers, self.inner.norm = torch.nn.ModuleList([layer]), torch.nn.Identity()
        if self.qwen:
            self.inner.config.layer_types = ["full_attention"]
        self.inner.set_experts_implementation("eager")

    def _normed(self, x, weight):
        eps = self.model.config.rms_norm_eps
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight + self.qwen)

    def logits(self, tokens, at, following):
        """For the round after `tokens[: at + 1]`, each step's, where `following` are the drafts before the last."""
        with torch.no_grad():
            states = self.model(torch.tensor([tokens[:at]]), output_hidden_states=True).hidden_states[-1][0]
        fed, rows = tokens[1 : at + 1], []
        for token in [*following, None]:
            embeds = self.model.get_input_embeddings()(torch.tensor(fed)).detach().clone()
            embeds[0] *= self.qwen
            joined = torch.cat([self._normed(embeds, self.enorm), self._normed(states, self.hnorm)], -1)
            last = self.inner(inputs_embeds=(joined @ self.projection.T)[None], use_cache=False)[0][0, -1:]
            normed = self._normed(last, self.norm)
            rows.append(self.model.lm_head(normed))
            states, fed = torch.cat([states, normed if self.normed_feedback else last]), [*fed, token]
        return torch.cat(rows)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantized(tensors, form):
    """The MTP layer's projections in block FP8 or in NVFP4, and the values that those stand for."""
    stored, values = dict(tensors), dict(tensors)
    for key, matrix in tensors.items():
        stem = key.removesuffix(".weight")
        if not (
            stem.startswith(("mtp.", f"model.layers.{LAYERS}."))
            and stem.endswith("_proj")
            and "eh_" not in stem
        ):
            continue
        if form == "fp8":
            scale = matrix.abs().max() / 448 * torch.ones(-(-len(matrix) // 128), -(-matrix.shape[1] // 128))
            stored[key], stored[f"{stem}.weight_scale_inv"] = (
                (matrix / scale[0, 0]).to(torch.float8_e4m3fn),
                scale,
            )
            values[key] = stored[key].float() * scale[0, 0]
        else:
            overall, groups = matrix.abs().max() / (6 * 448), matrix.unflatten(1, (-1, 16))
            scales = (groups.abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
            unit = scales.float()[..., None] * overall
            sizes = ((groups.abs() / unit)[..., None] - E2M1).abs().argmin(-1)
            codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
            stored[key] = codes[:, 0::2] + 16 * codes[:, 1::2]
            stored |= {
                f"{stem}.weight_scale": scales,
                f"{stem}.weight_scale_2": overall,
                f"{stem}.input_scale": torch.ones(()),
            }
            values[key] = (E2M1[sizes] * groups.sign() * unit).flatten(1)
    return stored, values


def wrap(target):
    """Make a Qwen3.5 the text part of a multimodal checkpoint, as the published ones are. It gets no vision weights."""
    text = json.loads((target / "config.json").read_text()) | {"architectures": None}
    text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    classes = ["Qwen3_5ForConditionalGeneration"]
    transformers.Qwen3_5Config(text_config=text, vision_config=vision, architectures=classes).save_pretrained(
        target
    )
    change_tensors(
        target, lambda old: {re.sub(r"^model\.", "model.language_model.", key): old[key] for key in old}
    )
