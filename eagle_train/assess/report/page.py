"""`report.html`: one file with no scripts and no links. Jinja escapes every value."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from eagle_train.assess.report.appraisal import NAMES
from eagle_train.assess.report.notes import ScoredReply
from eagle_train.files import atomic
from eagle_train.target.tokenizer import GrowingText

Coloured = list[tuple[str, bool]]
"""A reply in pieces, each with whether the head drafted it."""


def coloured(reply: ScoredReply, k: int, decode: Callable[[Sequence[int]], str]) -> Coloured:
    ids, spans = reply.tokens, [(1, False)]
    for accepted in reply.scored.rounds[k]:
        spans += [(accepted, True), (1, False)]
    pieces, stop, text = [], 0, GrowingText(decode)
    for size, drafted in spans:
        stop += size
        if piece := text.more(ids[:stop], whole=stop >= len(ids)):
            pieces.append((piece, drafted))
    return pieces


def write_page(path: Path, result: Mapping[str, Any], samples: Sequence[Coloured] = ()) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html.j2").render(r=result, samples=samples, names=NAMES)
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
