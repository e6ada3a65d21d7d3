"""The DeepSpeed config: made from the recipe, and overridden by the user's own JSON where that is safe."""

from pathlib import Path
from typing import Any

from deepmerge import always_merger

from eagle_train.errors import InputError
from eagle_train.files import read_json
from eagle_train.progress import log
from eagle_train.recipe.model import ComputeSettings

BUCKET = 50_000_000
OWNED_BY_THE_RECIPE = (
    "optimizer",
    "scheduler",
    "bf16",
    "gradient_clipping",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Configs written for transformers' Trainer leave values as "auto"."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }


def _users_own(path: Path) -> dict[str, Any]:
    config = _without_auto(read_json(path, "Correct compute.deepspeed_config."))
    if ignored := [key for key in OWNED_BY_THE_RECIPE if config.pop(key, None)]:
        log.warning("%s sets %s. The recipe decides that, so it is ignored.", path, ", ".join(ignored))
    for section in ("zero_optimization", "fp16"):
        if not isinstance(config.get(section, {}), dict):
            raise InputError(f"{path}: {section} is not an object", "Correct the file.")
    if config.get("zero_optimization", {}).get("stage", 2) not in (1, 2):
        raise InputError(
            f"{path} asks for a ZeRO stage other than 1 or 2", "Use one of those: Muon needs whole matrices."
        )
    if config.get("fp16", {}).get("enabled"):
        raise InputError(
            f"{path} asks for float16, in which the target's states overflow",
            "Remove it: compute.precision decides.",
        )
    return config


def zero_config(max_grad_norm: float, compute: ComputeSettings, *, bfloat16: bool) -> dict[str, Any]:
    config: dict[str, Any] = {
        # The loop marks each step's last micro-batch itself, and scales the loss.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {"stage": compute.zero_stage or 2, "reduce_bucket_size": BUCKET},
        # It would wait for the device before every micro-batch.
        "timers": {"throughput": {"enabled": False}},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if compute.offload_optimizer:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    return (
        always_merger.merge(config, _users_own(Path(compute.deepspeed_config)))
        if compute.deepspeed_config
        else config
    )
