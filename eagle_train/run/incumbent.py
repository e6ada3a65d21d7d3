"""The draft that is served today, which a head must beat."""

from dataclasses import dataclass, replace
from pathlib import Path

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.config import locate, names_ngram, names_shipped, read_head_config
from eagle_train.drafts.kinds import SHIPPED
from eagle_train.errors import InputError
from eagle_train.files import digest
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.weights import Weights

OLD_HEAD = "the old head"


@dataclass(frozen=True)
class Incumbent:
    name: str
    """As `--incumbent` takes it."""
    title: str
    place: Repository | None
    spec: HeadSpec | None = None
    """None if it is not to be scored: it has an obstacle, or a run has scored it as its old head."""
    obstacle: str | None = None
    mark: str | None = None
    """It changes with the files of a head's folder, and with how the serving vLLM runs them."""

    @property
    def layers(self) -> tuple[int, ...]:
        return self.spec.aux_layers if self.spec else ()


def _shipped_title(name: str) -> str:
    return f"the target's {SHIPPED[name].title} layer"


def _mark(spec: HeadSpec, place: Repository, target: TargetSpec) -> str:
    own_folder = place.local and place != target.repository
    files = sorted(path for path in Path(place.name).iterdir() if path.is_file()) if own_folder else []
    return digest([repr(spec), [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]])


def shipped_draft(target: TargetSpec, vllm: Vllm, *, config_only: bool = False) -> Incumbent | None:
    for name, kind in SHIPPED.items():
        if kind.declared(target.config):
            title = _shipped_title(name)
            try:
                spec = read_head_config(target.repository, target, vllm).spec
                if config_only or kind.is_among(spec, Weights(target.repository, every_file=True)):
                    return Incumbent(
                        name, title, target.repository, spec, mark=_mark(spec, target.repository, target)
                    )
                log.warning(
                    "The checkpoint of %s lacks its %s layer, so that is no baseline.",
                    target.repository,
                    kind.title,
                )
            except InputError as error:
                return Incumbent(name, title, target.repository, obstacle=f"{error.cause}.")
    return None


def find_incumbent(
    recipe: Recipe, target: TargetSpec, vllm: Vllm, *, config_only: bool = False
) -> Incumbent | None:
    """The one that is named, or else the target's own. Every report has n-gram drafting anyway."""
    if (name := recipe.eval.incumbent) is None:
        return shipped_draft(target, vllm, config_only=config_only)
    if names_ngram(name):
        return None
    try:
        spec = read_head_config(name, target, vllm).spec
    except InputError as error:
        fix = "Give --incumbent the draft that you serve, or ngram. A run in --from passes its own on."
        raise InputError(f"The incumbent cannot be used. {error.cause}", fix) from error
    place = locate(name, target)
    title = _shipped_title(name) if names_shipped(name) else "the incumbent"
    return Incumbent(name, title, place, spec, mark=_mark(spec, place, target))


def run_incumbent(
    recipe: Recipe, target: TargetSpec, vllm: Vllm, spec: HeadSpec, *, config_only: bool = False
) -> Incumbent | None:
    """For a run that trains `spec`. Where there is no other, it is the head in `--init`."""
    found, init = find_incumbent(recipe, target, vllm, config_only=config_only), recipe.head.init
    if not init:
        return found
    try:
        if found and found.place != locate(init, target):
            return found
        found = found or Incumbent(
            init, OLD_HEAD, locate(init, target), read_head_config(init, target, vllm).spec
        )
    except InputError:  # A run that has begun needs it no more.
        return found or Incumbent(init, OLD_HEAD, None)
    return replace(found, spec=None, obstacle=None) if found.layers in ((), spec.aux_layers) else found


def further_layers(incumbent: Incumbent | None, spec: HeadSpec) -> tuple[int, ...]:
    """Those that only the incumbent reads."""
    return tuple(layer for layer in incumbent.layers if layer not in spec.aux_layers) if incumbent else ()
