"""The target itself, in this process, through transformers."""

import copy
import inspect
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import psutil
import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from eagle_train.errors import InputError, first_line
from eagle_train.ops import linear
from eagle_train.ops.devices import without_cudnn
from eagle_train.progress import waiting
from eagle_train.recipe.model import TargetSettings
from eagle_train.target.overrides import TEXT_KEYS
from eagle_train.target.spec import TargetSpec
from eagle_train.target.weights import Weights

PREFILL_CHUNK = 512
USE_A_SERVER = "Serve it with vLLM, and pass --server."
LOADING_FAULTS = OSError, ValueError, KeyError, ImportError, RuntimeError


class TargetUnavailable(InputError):
    """The target cannot run in this process."""

    @classmethod
    def because(cls, error: Exception, spec: TargetSpec) -> Self:
        return cls(f"transformers cannot load {spec.repository}: {first_line(error)}", USE_A_SERVER)


class LoadFailed(TargetUnavailable):
    """It should have: transformers has its class, and it fits."""


@dataclass(frozen=True)
class States:
    aux: Tensor
    """[rows, A * Ht]."""
    final: Tensor
    """[rows, Ht], after the final norm."""
    logits: Tensor
    """[rows asked for, V]."""


def free_memory(device: str = "auto") -> int:
    if device == "cpu" or not torch.cuda.is_available():
        return psutil.virtual_memory().available
    indices = range(torch.cuda.device_count()) if device == "auto" else [torch.device(device).index or 0]
    return sum(torch.cuda.mem_get_info(index)[0] for index in indices)


def _override(config: Any, overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        if key in TEXT_KEYS:
            _override(getattr(config, key, None) or config.text_config, value)
        else:
            setattr(config, key, copy.deepcopy(value))


@waiting("the target to load", any_rank=True)
def _load(spec: TargetSpec, settings: TargetSettings, device: str, most_bytes: float) -> Any:
    repository = spec.repository
    source = {"revision": repository.revision, "trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(repository.name, **source)
    _override(config, spec.overrides)
    wrapped = (
        "text_config" in spec.config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    loader = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    automatic = "float32" if device == "cpu" else "bfloat16"
    dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)

    with torch.device("meta"):
        on_meta = loader.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
    needed, free = sum(p.numel() for p in on_meta.parameters()) * dtype.itemsize, free_memory(device)
    if needed > min(0.9 * free, most_bytes):
        raise TargetUnavailable(
            f"{repository} needs {needed / 1e9:,.1f} GB here, and {free / 1e9:,.1f} GB is free", USE_A_SERVER
        )
    if len(Weights(repository)) < spec.num_hidden_layers * 2 + 2:
        raise TargetUnavailable(f"The checkpoint of {repository} does not hold its layers", USE_A_SERVER)
    try:
        model, info = loader.from_pretrained(
            repository.name,
            config=config,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            use_kernels=False,  # On a GPU, transformers would fetch code from the Hub and run it.
            **source,
        )
    except LOADING_FAULTS as error:
        raise LoadFailed.because(error, spec) from error
    if missing := sorted(
        name for name in info["missing_keys"] if "vis" not in name and "projector" not in name
    ):
        raise TargetUnavailable(f"The checkpoint of {repository} lacks {missing[0]}", USE_A_SERVER)
    if device == "cpu":
        linear.use_in(model)
    return model.eval()


class TargetModel:
    def __init__(
        self,
        spec: TargetSpec,
        settings: TargetSettings,
        aux_layers: tuple[int, ...],
        most_bytes: float = math.inf,
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        device = "cpu" if settings.device == "auto" and not torch.cuda.is_available() else settings.device
        try:
            self.model = _load(spec, settings, device, most_bytes)
        except LOADING_FAULTS as error:
            raise TargetUnavailable.because(error, spec) from error
        self.spec, self.aux_layers = spec, aux_layers
        if spec.num_hidden_layers in aux_layers:  # transformers gives that state only after the final norm.
            self.model.get_decoder().norm.register_forward_pre_hook(
                lambda _, x: setattr(self, "_unnormed", x[0])
            )
        self.device, self.dtype = self.model.device, self.model.dtype
        self._cache_argument = (
            "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        )
        kinds = {type(layer) for layer in DynamicCache(config=self.model.config).layers}
        self.plain_cache = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        """Each layer keeps only keys and values, so that its cache can be cut and batched."""
        text = self.model.config.get_text_config()
        window = getattr(text, "sliding_window", None)
        named = getattr(text, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
        self.windows = {kind: window if kind == "sliding_attention" else None for kind in named}
        """How far back each kind of layer sees."""
        self.takes_masks = self.plain_cache and set(named) <= {"full_attention", "sliding_attention"}

    def new_cache(self) -> Any:
        """Sliding layers keep all their keys here, so that they can be rewound. The mask still hides them."""
        return DynamicCache() if self.plain_cache else DynamicCache(config=self.model.config)

    @torch.no_grad()
    @without_cudnn()
    def run(self, tokens: Tensor, cache: Any, logits: int = 1, **inputs: Any) -> States:
        """Feed tokens [batch, length]. The states' rows are flattened in that order."""
        out = self.model(
            input_ids=tokens.to(self.device),
            use_cache=True,
            output_hidden_states=True,
            logits_to_keep=logits,
            **{self._cache_argument: cache},
            **send_to_device(inputs, self.device),
        )
        *layers, final = out.hidden_states
        layers.append(vars(self).pop("_unnormed", None))
        taken = (layers[index].to(self.device) for index in self.aux_layers)
        # Of several residual streams, vLLM gives a head the mean.
        aux = torch.cat([state.mean(2) if state.dim() == 4 else state for state in taken], -1)
        return States(aux.flatten(0, 1), final.flatten(0, 1), out.logits.flatten(0, 1))


class CachedSequence:
    """One sequence running through the target, with its cache."""

    def __init__(self, target: TargetModel) -> None:
        self.target = target
        self.cache = target.new_cache()
        self.tokens: list[int] = []
        self._snapshot: tuple[int, Any] | None = None

    def feed(self, tokens: list[int], logits: int = 1) -> States:
        """States for all of `tokens`, and logits for the last few."""
        cuts = [*range(0, max(len(tokens) - logits, 1), PREFILL_CHUNK), len(tokens)]
        parts = [
            self.target.run(
                torch.tensor([tokens[start:stop]]), self.cache, logits if stop == len(tokens) else 1
            )
            for start, stop in pairwise(cuts)
        ]
        self.tokens += tokens
        return States(
            torch.cat([p.aux for p in parts]), torch.cat([p.final for p in parts]), parts[-1].logits
        )

    def snapshot(self) -> None:
        """Make a rewind to here, or to any later point, cheap. Recurrent states cannot be cut, so they are copied."""
        if not self.target.plain_cache:
            self._snapshot = len(self.tokens), copy.deepcopy(self.cache)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        kept = self.tokens[:length]
        if len(kept) == len(self.tokens):
            return
        if self.target.plain_cache:
            self.cache.crop(length - len(self.tokens))
            self.tokens = kept
            return
        if self._snapshot and self._snapshot[0] <= length:
            start, self.cache = self._snapshot
        else:
            start, self.cache = 0, self.target.new_cache()
        self._snapshot, self.tokens = None, kept[:start]
        if start < length:
            self.feed(kept[start:])
