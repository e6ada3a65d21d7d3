"""Changes the weights of a running vLLM's draft, between two steps of the engine.

It runs in each worker, as `--worker-extension-cls eagle_train_swap.Worker`. vLLM takes only one such class, so any
other is named in EAGLE_TRAIN_WORKER_EXTENSION.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer, restore_layer_on_meta
from vllm.utils.torch_utils import set_default_torch_dtype

log = init_logger(f"vllm.{__name__}")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its own, with those that vLLM derives from them."""
    held = vars(module) | module._buffers | module._parameters
    return {name: each for name, each in held.items() if isinstance(each, Tensor) and name != "kv_cache"}


class _Saved:
    """Some modules as they are now. Their tensors' values wait in main memory."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors = {module: _tensors(module) for module in modules}
        self._values = [
            (each, each.detach().to("cpu", copy=True))
            for own in self.tensors.values()
            for each in own.values()
        ]
        holders = [*modules, *filter(None, (getattr(module, "quant_method", None) for module in modules))]
        self.attributes = [
            (
                holder,
                {
                    name: copy(each) if isinstance(each, dict | set) else each
                    for name, each in vars(holder).items()
                },
            )
            for holder in holders
        ]

    @torch.inference_mode()
    def restore(self) -> None:
        for holder, attributes in self.attributes:
            vars(holder).clear()
            vars(holder).update(attributes)
        for tensor, value in self._values:
            tensor.copy_(value)

    @torch.inference_mode()
    def keep_addresses(self) -> None:
        """CUDA graphs read the tensors that they were captured with, so the new values move into those."""
        for module, tensors in self.tensors.items():
            now = _tensors(module)
            for name, old in tensors.items():
                if (new := now[name]) is not old:
                    if new.shape != old.shape:
                        raise ValueError(f"{name} would be {list(new.shape)}, and is {list(old.shape)}")
                    old.copy_(new)
                    setattr(module, name, old)


@contextmanager
def _standing_in(parent: nn.Module, name: str) -> Iterator[None]:
    """For a module that the draft borrows. Whatever a file holds for it must not reach the target."""
    borrowed, deaf = getattr(parent, name), nn.Module()
    for key, _ in borrowed.named_parameters(recurse=False):
        deaf.register_parameter(key, nn.Parameter(torch.empty(0), requires_grad=False))
        getattr(deaf, key).weight_loader = lambda *_, **__: None
    setattr(parent, name, deaf)
    try:
        yield
    finally:
        setattr(parent, name, borrowed)


class _Slot:
    """A worker's draft. Its public methods are what the API server may ask for."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._config = worker, worker.vllm_config
        self._draft = worker.get_draft_model()  # On a pipeline, only the last stage has one.
        theirs = set(worker.get_model().parameters())
        modules = list(self._draft.modules()) if self._draft else []
        self._borrowed = {each for each in modules if not theirs.isdisjoint(each.parameters(recurse=False))}
        self._own = [each for each in modules if each not in self._borrowed]
        self._facts: dict[str, Any] = {}
        self._earlier: tuple[_Saved, str | None] | None = None
        self._folder: Path | None = None
        self._captured: Any = None
        """What the modules held at the start. Graphs go on reading the tensors of a quantized layer's first kernels."""

    def _obstacle(self) -> str | None:
        if self._worker.device.type == "cpu" and not self._config.model_config.enforce_eager:
            return "on a CPU its compiled code holds the weights, so it needs --enforce-eager"
        if (
            self._config.parallel_config.enable_eplb
            and self._config.speculative_config.draft_model_config.is_moe
        ):
            return "--enable-eplb moves the draft's experts between GPUs"
        return None

    def begin(self, config: dict[str, Any], digest: str | None) -> None:
        self._facts = self._facts or {"instance": secrets.token_hex(8), "config": config, "digest": digest}

    def state(self) -> dict[str, Any]:
        named = self._draft.named_modules() if self._draft else ()
        own = {name.rpartition(".")[2] for name, each in named if each not in self._borrowed}
        return self._facts | {
            "drafts": self._draft is not None,
            "owns": sorted(own & {"embed_tokens", "lm_head"}),
            "on_trial": self._earlier is not None,
            "obstacle": self._obstacle(),
        }

    def receive(self, upload: str, name: str, offset: int, data: bytes) -> None:
        """A machine's workers write the same bytes to one file."""
        if (folder := Path(tempfile.gettempdir(), f"eagle-train-head-{upload}")) != self._folder:
            self.discard()
            folder.mkdir(mode=0o700, exist_ok=True)
            self._folder = folder
        with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def _load(self, folder: Path, saved: _Saved) -> None:
        """In the order of vLLM's start. Its layer-by-layer reload would build DFlash's fused weights too early."""
        weighty = [each for each in self._own if not is_deferred_attention_layer(each)]
        weighty = [each for each in weighty if get_layerwise_info(each).restore_metadata[0]]
        for module in weighty:
            restore_layer_on_meta(module, get_layerwise_info(module))
            materialize_layer(module, get_layerwise_info(module))
            for name, new in _tensors(module).items():  # Not every tensor is in the file.
                if (old := saved.tensors[module].get(name)) is not new:
                    new.data.copy_(old if old is not None and old.shape == new.shape else new.new_zeros(()))
        settings = self._config.speculative_config.draft_model_config
        with ExitStack() as stack:
            for parent in self._own:
                for name, child in list(parent._modules.items()):
                    if child in self._borrowed:
                        stack.enter_context(_standing_in(parent, name))
            stack.callback(setattr, settings, "model", settings.model)
            settings.model = str(folder)  # DFlash seeks its mask embedding there.
            self._draft.load_weights(iter(load_file(folder / "model.safetensors").items()))
        for module in weighty:
            if method := getattr(module, "quant_method", None):
                vars(module).pop("_already_called_process_weights_after_loading", None)
                kernel = getattr(method, "moe_kernel", None)
                method.process_weights_after_loading(module)
                if kernel and method.moe_kernel is kernel:  # vLLM has only a new kernel pack the experts.
                    kernel.fused_experts.process_weights_after_loading(module)
        for module in filter(is_deferred_attention_layer, self._own):
            module.process_weights_after_loading(settings.dtype)
        if hasattr(self._draft, "process_weights_after_loading"):
            self._draft.process_weights_after_loading()
        saved.keep_addresses()

    @torch.inference_mode()
    def _follow_the_vocabulary(self) -> None:
        """DSpark keeps a copy of the map, to sample its drafts."""
        speculator = getattr(self._worker.model_runner, "speculator", None)
        if (ids := getattr(speculator, "_d2t_scatter_index", None)) is not None:
            ids.copy_(torch.arange(len(ids), device=ids.device) + self._draft.draft_id_to_target_id)
            speculator._draft_scatter_buf.fill_(-torch.inf)  # type: ignore[union-attr]

    def swap(self, upload: str, digest: str) -> None:
        """The new head is on trial until `keep` or `restore`."""
        if self._earlier or not (self._folder and self._folder.name.endswith(upload)):
            raise RuntimeError("another deployment is under way")
        self._earlier = _Saved(self._own), self._facts["digest"]
        self._captured = self._captured or self._earlier[0].attributes
        try:
            dtype = self._config.speculative_config.draft_model_config.dtype
            with torch.no_grad(), set_current_vllm_config(self._config), set_default_torch_dtype(dtype):
                if self._draft:
                    self._load(self._folder, self._earlier[0])
            self._follow_the_vocabulary()
        except Exception:
            self.restore()
            raise
        self._facts["digest"] = digest

    def restore(self) -> None:
        if self._earlier:
            saved, self._facts["digest"] = self._earlier
            saved.restore()
            self._follow_the_vocabulary()
        self._earlier = None

    def keep(self) -> None:
        self._earlier = None


_Other: Any = resolve_name(os.environ.get("EAGLE_TRAIN_WORKER_EXTENSION") or "builtins.object")


class Worker(_Other):
    def eagle_train_head(self, action: str, *arguments: Any) -> dict[str, Any]:
        """It never raises: the engine would then leave the other workers' answers unread, and lose its place."""
        try:
            if "_eagle_train_slot" not in vars(self):
                self._eagle_train_slot = _Slot(self)
            return getattr(self._eagle_train_slot, action)(*arguments) or {}
        except Exception as error:
            log.exception("The draft's %s failed", action)
            return {"error": f"{type(error).__name__}: {error}"[:300]}
