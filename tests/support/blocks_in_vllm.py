"""Run in vLLM's environment: the block draft that its own code reads from each folder's config.

A Kimi-K3 draft is also built, without storage, and loaded from tensors of the given names and shapes.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models import qwen3_dflash
from vllm.transformers_utils.config import get_config, set_default_rope_theta
from vllm.transformers_utils.configs.eagle import EAGLEConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id


def speculation(folder, kind):
    config = get_config(folder, trust_remote_code=False)
    if kind == "dflash" and config.model_type != "speculators":
        config = EAGLEConfig(config, method=kind, model_type="eagle")
    return SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=config), num_speculative_tokens=7)


def read(folder, kind):
    given = speculation(folder, kind)
    config = given.draft_model_config.hf_config
    set_default_rope_theta(config, default_theta=1e6)
    with mock.patch.object(qwen3_dflash, "get_current_vllm_config"):
        layers = [qwen3_dflash._resolve_layer_attention(config, at) for at in range(config.num_hidden_layers)]
    return {
        "aux_layers": get_eagle3_aux_layers_from_config(given),
        "aux_width": qwen3_dflash._get_dflash_fc_input_size(SimpleNamespace(speculative_config=given)),
        "mask_token_id": get_parallel_drafting_token_id(config),
        "windows": [window for window, _ in layers],
        "causal_layers": [at for at, (_, causal) in enumerate(layers) if causal],
        "sample_from_anchor": kind == "dspark" and getattr(config, "sample_from_anchor", True),
        "rope_theta": config.rope_parameters["rope_theta"],
        "context": config.max_position_embeddings,
        "keys": None if config.model_type == "k3_dspark" else [config.num_key_value_heads, config.head_dim],
    }


def unloaded(folder, shapes):
    """The parameters that these tensors leave as they were. Any other name or shape raises. Only kernels are mocked."""
    from vllm.models.kimi_k3.nvidia import dspark_mla, mla

    engine = mock.MagicMock(speculative_config=speculation(folder, "dspark"))
    engine.model_config.get_total_num_hidden_layers.return_value = 93
    engine.cache_config = (real := VllmConfig()).cache_config
    kernels = mock.Mock()
    kernels().get_impl_cls()().dcp_world_size = 1
    with set_current_vllm_config(real):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        with (
            torch.device("meta"),
            mock.patch.object(dspark_mla, "get_draft_quant_config", return_value=None),
            mock.patch.multiple(mla, get_attn_backend=kernels, get_mla_prefill_backend=mock.DEFAULT),
        ):
            model = dspark_mla.K3DSparkForCausalLM(vllm_config=engine)
            loaded = model.load_weights((name, torch.empty(shape)) for name, shape in shapes.items())
    return sorted(dict(model.named_parameters()).keys() - loaded)


if __name__ == "__main__":
    cases, results = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    found = {name: read(*case) for name, case in cases["folders"].items()}
    results.write_text(json.dumps(found | {"unloaded": unloaded(*cases["k3"])}))
