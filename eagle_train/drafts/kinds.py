"""The table of kinds. No other module names one."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts import clues
from eagle_train.drafts.base import Head, HeadSpec
from eagle_train.drafts.block.kind import DFlash, DSpark
from eagle_train.drafts.eagle3.kind import Eagle3
from eagle_train.drafts.interface import Kind, Shipped
from eagle_train.drafts.mtp.kind import Mtp
from eagle_train.errors import HeadError

KINDS: dict[str, Kind[Any]] = {"dspark": DSpark(), "dflash": DFlash(), "eagle3": Eagle3(), "mtp": Mtp()}
"""The first that recognises a config gets it. A DSpark's may have a section named for DFlash, and EAGLE-3 takes
some that name no kind. Any of those may have its target's keys for an MTP layer."""
SHIPPED = {name: kind for name, kind in KINDS.items() if isinstance(kind, Shipped)}
SIDE_FILES = [name for kind in KINDS.values() for name in kind.side_files]
UNSUPPORTED = {
    "dflash2": "a DFlash2",
    "dspine": "a DSpine",
    "lilicorr": "a LiLiCorr",
    "xpress": "an XPress",
    "domino": "a Domino",
    "omnidspark": "a Qwen3-Omni DSpark",
    "peagle": "a P-EAGLE",
    "medusa": "a Medusa",
}
"""By a word in their configs."""


def kind_of(spec: HeadSpec) -> Kind[Any]:
    return KINDS[spec.kind]


def meta_head(spec: HeadSpec) -> Head:
    return kind_of(spec).head.on_meta(spec)


def any_head() -> str:
    first, *others = reversed([kind for name, kind in KINDS.items() if name not in SHIPPED])
    *titles, last = (kind.title for kind in (first, *others, *SHIPPED.values()))
    return f"{first.article} {', '.join(titles)} or {last} head"


def kind_in(config: Mapping[str, Any], where: str) -> Kind[Any]:
    """The kind of a `config.json`. Any other draft is refused by name."""
    words = clues.words(config)
    other = next((name for word, name in UNSUPPORTED.items() if word in words), None)
    if not other and (kind := next((kind for kind in KINDS.values() if kind.recognises(config)), None)):
        return kind
    if not other and "eagle" in clues.labels(config):
        other = "an EAGLE-1 or EAGLE-2"
    if other:
        fix = f"Train a new head, or give {any_head()}."
        raise HeadError(f"{where} is {other} draft, not {any_head()}", fix, "not_eagle3")
    fix = "Give the draft head's folder; the target goes in --target."
    raise HeadError(f"{where} is not {any_head()}", fix, "not_eagle3")
