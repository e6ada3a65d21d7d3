"""Run in vLLM's environment: what its own parser and cache planner make of our commands, and what our connector
asks of CUDA, all with no GPU.

Reads named cases from one JSON file and writes their results to another. The layers' cache specs are built here
from the configs, as the models' layers would build them on CUDA.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from eagle_train_connector import ChunkedStatesConnector
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Shapes
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils as planner

HALF = torch.bfloat16
SEQUENCES, BATCH_TOKENS = 1024, 16384
"""vLLM's defaults for a server on a large GPU."""


def attention(config, tp, block, window=None):
    if config.get("kv_lora_rank"):
        width = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        return specs.MLAAttentionSpec(block_size=block, num_kv_heads=1, head_size=width, dtype=HALF)
    sizes = {
        "block_size": block,
        "num_kv_heads": max(config["num_key_value_heads"] // tp, 1),
        "head_size": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "dtype": HALF,
    }
    return (
        specs.SlidingWindowSpec(**sizes, sliding_window=window)
        if window
        else specs.FullAttentionSpec(**sizes)
    )


def linear_state(config, tp, drafts):
    if kda := config.get("linear_attn_config"):
        kernel = kda["short_conv_kernel_size"]
        return Shapes.kda_state_shape(
            tp, kda["num_heads"], kda["head_dim"], conv_kernel_size=kernel, num_spec=drafts
        )
    sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    return Shapes.gated_delta_net_state_shape(tp, *(config[f"linear_{size}"] for size in sizes), drafts)


def cache_specs(config, head, args):
    tp, speculation = args.tensor_parallel_size, args.speculative_config
    drafts, block = speculation["num_speculative_tokens"], 64 if config.get("kv_lora_rank") else 16
    kda = config.get("linear_attn_config", {}).get("kda_layers", ())
    kinds = config.get("layer_types") or [
        "linear_attention" if at + 1 in kda else "full_attention" for at in range(config["num_hidden_layers"])
    ]
    layers = {}
    if "linear_attention" in kinds:
        state = {"shapes": linear_state(config, tp, drafts), "dtypes": (HALF, torch.float32)}
        # An attention page grows until it holds a linear layer's state, which is then padded to match.
        step = 128 if kda else 16
        block = step * -(
            -specs.MambaSpec(1, **state).page_size_bytes // attention(config, tp, step).page_size_bytes
        )
        page = attention(config, tp, block).page_size_bytes
        linear = specs.MambaSpec(
            block, **state, page_size_padded=page, mamba_cache_mode="align", num_speculative_blocks=drafts
        )
    for at, kind in enumerate(kinds):
        window = config["sliding_window"] if kind == "sliding_attention" else None
        layers[f"layers.{at}"] = (
            linear if kind == "linear_attention" else attention(config, tp, block, window)
        )
        if "index_topk" in config:
            width = config["index_head_dim"] + 4
            layers[f"layers.{at}.indexer"] = specs.MLAAttentionSpec(
                block_size=block, num_kv_heads=1, head_size=width, dtype=torch.uint8
            )
    if speculation["method"] != "extract_hidden_states":
        return layers | {
            f"layers.{len(kinds) + at}": attention(head, tp, block) for at in range(head["layers"])
        }
    ids = speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
    states = specs.HiddenStateCacheSpec(
        block_size=block, num_kv_heads=len(ids), head_size=config["hidden_size"], dtype=HALF
    )
    return layers | {f"cache_only_layers.{len(kinds)}": states}


def start(parser, case):
    args = parser.parse_args(case["arguments"])
    validate_parsed_serve_args(args)
    assert args.tool_call_parser in (None, *ToolParserManager.list_registered())
    assert args.reasoning_parser in ("", *ReasoningParserManager.list_registered())
    result = {name: getattr(args, name) for name in ("speculative_config", "max_model_len")}
    result["gpus"] = args.tensor_parallel_size * args.data_parallel_size * args.pipeline_parallel_size
    result["connector"] = args.kv_transfer_config and args.kv_transfer_config.kv_connector
    if not (config := case.get("config")):
        return result

    vllm = VllmConfig()
    context = config.get("max_position_embeddings") or config["model_max_length"]
    vllm.model_config = SimpleNamespace(
        max_model_len=context if args.max_model_len in (None, -1) else args.max_model_len,
        original_max_model_len=args.max_model_len,
        hf_config=SimpleNamespace(**config),
        hf_text_config=SimpleNamespace(**config),
    )
    vllm.scheduler_config.disable_hybrid_kv_cache_manager = args.disable_hybrid_kv_cache_manager
    vllm.scheduler_config.max_num_batched_tokens = BATCH_TOKENS
    vllm.cache_config.kv_cache_layout, vllm.cache_config.mamba_cache_mode = "LBNHC", "align"
    room = int(case["gpu_bytes"] * args.gpu_memory_utilization - case["taken_bytes"])
    try:
        (cache,) = planner.get_kv_cache_configs(vllm, [cache_specs(config, case["head"], args)], [room])
        if result["connector"]:
            ExampleHiddenStatesConnector._find_cache_kv_group_id(cache)
    except (ValueError, NotImplementedError) as error:
        return result | {"refusal": str(error)}
    if cache.has_mamba_layers and cache.num_blocks < (args.max_num_seqs or SEQUENCES):
        return result | {"refusal": f"{cache.num_blocks} blocks are fewer than the sequences"}
    needed = planner._max_memory_usage_bytes_from_groups(vllm, cache.kv_cache_groups)
    return result | {"context": vllm.model_config.max_model_len, "cache_bytes": needed}


class OnGpuThree(torch.Tensor):
    is_cuda, device = True, "cuda:3"


def use_of_cuda(folder):
    """How many streams three requests open, and the device that each writer is on when it takes one up."""
    thread, devices = threading.local(), []
    cuda = mock.Mock(set_device=lambda device: setattr(thread, "device", device))
    cuda.stream = lambda stream: nullcontext(devices.append(getattr(thread, "device", "cuda:0")))
    connector = ChunkedStatesConnector.__new__(ChunkedStatesConnector)
    connector._vllm_config = config = mock.Mock(parallel_config=VllmConfig().parallel_config)
    config.parallel_config.tensor_parallel_size = 8
    config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids = [2]
    connector._kv_cache, connector._is_tp_rank_zero = torch.ones(1, 1, 4, 8).as_subclass(OnGpuThree), True
    connector._lock_fds, connector._req_futures, connector._req_copy_events = {}, {}, {}
    with mock.patch("torch.cuda", cuda), ThreadPoolExecutor(3) as connector._executor:
        for name in "abc":
            save = {
                "filename": f"{folder}/{name}",
                "token_ids": torch.arange(3),
                "block_ids": [0],
                "start": 0,
            }
            connector._submit_async_write(SimpleNamespace(req_id=name, **save))
    return {"streams": cuda.Stream.call_count, "devices": devices, "file": f"{folder}/c"}


if __name__ == "__main__":
    cases, results = map(Path, sys.argv[1:])
    parser = make_arg_parser(FlexibleArgumentParser())
    started = {name: start(parser, case) for name, case in json.loads(cases.read_text()).items()}
    results.write_text(json.dumps(started | {"connector": use_of_cuda(results.parent)}))
