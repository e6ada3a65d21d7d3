"""What a `config.json` says of its kind of draft."""

from collections.abc import Mapping
from typing import Any


def labels(config: Mapping[str, Any]) -> str:
    """The names that it gives itself, in lower case."""
    return str([config.get(key) for key in ("architectures", "model_type", "speculators_model_type")]).lower()


def words(config: Mapping[str, Any]) -> str:
    """Those, and the names of its sections."""
    return f"{labels(config)} {[key for key in config if key.endswith('_config')]}".lower()


def has_mtp(config: Mapping[str, Any]) -> bool:
    return bool(config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers"))
