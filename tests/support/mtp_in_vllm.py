"""Run in vLLM's environment: start an engine from each serve command, and note its replies and every MTP draft.

The engines run in this process's forks and without an API server, which saves most of the time of a start.
"""

import json
import os
import secrets
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

sys.path.append(str(Path(__file__).parents[2] / "eagle_train/teacher/plugin"))
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# vLLM's module for Qwen3.5 imports these, and they need torchvision. No text passes through them.
for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
    sys.modules[f"transformers.models.{name}"] = MagicMock()

from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.spec_decode.eagle import EagleProposer  # noqa: E402
from vllm.v1.worker import cpu_worker  # noqa: E402, F401

DRAFTS = []
CLASSES = (
    "Glm4MoeForCausalLM Glm4MoeMTPModel DeepseekV3ForCausalLM DeepSeekMTPModel Qwen3NextForCausalLM Qwen3NextMTP "
    "Qwen3_5ForConditionalGeneration Qwen3_5MTP Qwen3_5MoeForCausalLM Qwen3_5MoeMTP"
)


def recording(drafter, *arguments, propose=EagleProposer.propose, **given):
    """Notes each round's position, anchor and drafts."""
    rows = given["token_indices_to_sample"]
    rows = given["common_attn_metadata"].query_start_loc[1:] - 1 if rows is None else rows
    positions = given["target_positions"].reshape(-1, len(given["target_token_ids"]))[0, rows.long()] + 1
    anchors = zip(positions.tolist(), given["next_token_ids"].tolist(), strict=True)
    drafts = propose(drafter, *arguments, **given)
    DRAFTS.extend([*anchor, *own] for anchor, own in zip(anchors, drafts.tolist(), strict=True))
    return drafts


def swap(engine, head):
    """As `deploy` has each worker do it."""
    upload = secrets.token_hex(16)
    weights = Path(head, "model.safetensors").read_bytes()
    for call in (
        ("begin", {}, None),
        ("receive", upload, "model.safetensors", 0, weights),
        ("swap", upload, ""),
        ("discard",),
    ):
        assert engine.collective_rpc("eagle_train_head", args=call) == [{}]


def answered(engine, prompts, tokens):
    DRAFTS.clear()
    answers = engine.generate(
        [{"prompt_token_ids": ids} for ids in prompts], SamplingParams(temperature=0, max_tokens=tokens)
    )
    replies = [
        {"prompt": each.prompt_token_ids, "reply": list(each.outputs[0].token_ids)} for each in answers
    ]
    return {"replies": replies, "drafts": sorted(DRAFTS)}


def served(arguments, prompts, tokens, then=None):
    """`then` is a layer to put in while it runs, and to take out again."""
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(arguments)
    parsed.distributed_executor_backend, parsed.worker_extension_cls = "uni", "eagle_train_swap.Worker"
    engine = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
    result = answered(engine, prompts, tokens)
    if then:
        swap(engine, then)
        result["swapped"] = answered(engine, prompts, tokens)
        engine.collective_rpc("eagle_train_head", args=("restore",))
        result["restored"] = answered(engine, prompts, tokens)
    return result


if __name__ == "__main__":
    EagleProposer.propose = recording
    for name in CLASSES.split():  # Or vLLM would start a Python for each, to look at it.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    for result, case in json.loads(Path(sys.argv[1]).read_text()).items():
        if not os.fork():
            try:
                Path(result).write_text(json.dumps(served(**case)))
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()
