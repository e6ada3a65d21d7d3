"""A prompt's text, piece by piece, and its rough length in tokens without a tokenizer."""

import string
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle_train.records import Message, Request

Piece = Message | str | list[int]
"""A message, the tools and switches in the form of one, or a part of a prompt that was logged as rendered."""
RENDERED_PART = 4096
ID_BYTES = 8
END_OF_MESSAGE = "\x1e"


def _pair_weights() -> NDArray[np.float32]:
    """What a byte adds, after each other byte. A token tends to begin where the sort of character changes."""
    sorts = {string.ascii_lowercase: 0.1, string.ascii_uppercase: 0.3, string.digits: 0.6, " \t": 0.05}
    sorts |= {string.punctuation + "\r\n": 0.3, END_OF_MESSAGE: 3.0}
    sort, weight = np.full(256, -1), np.full(256, 0.3)
    for number, (characters, each) in enumerate(sorts.items()):
        members = list(characters.encode())
        sort[members], weight[members] = number, each
    begins = (sort[:, None] != sort) & (np.arange(256) != ord(" "))[:, None]
    return (weight + 0.6 * begins).astype(np.float32)


_PAIR_WEIGHTS = _pair_weights()
GROUPS = 3
GROUP_OF = np.array(
    [2 if byte > 127 else chr(byte) not in string.ascii_lowercase + " " for byte in range(256)]
)
"""By byte: words, the rest of ASCII, and other scripts. Tokenizers differ most in how these compare."""


def pieces_of(request: Request, messages: list[Message]) -> list[Piece]:
    """In the order in which most templates render them."""
    if (rendered := request.rendered) is not None:
        return [rendered[at : at + RENDERED_PART] for at in range(0, len(rendered), RENDERED_PART)]
    pieces: list[Any] = list(messages)
    if request.tools or request.template_kwargs:
        after_system = bool(pieces) and pieces[0]["role"] in ("system", "developer")
        pieces.insert(after_system, {"role": "", "tools": request.tools, "with": request.template_kwargs})
    return pieces


def text_of(piece: Message | str) -> str:
    if isinstance(piece, str):
        return piece
    calls = (call["function"] for call in piece.get("tool_calls", ()))
    said = piece.get("reasoning_content"), piece.get("content"), piece.get("tools"), piece.get("with"), *calls
    return f"{piece['role']}\n{''.join(map(str, filter(None, said)))}{END_OF_MESSAGE}"


def bytes_of(piece: Piece) -> bytes:
    if isinstance(piece, list):
        try:
            return array("q", piece).tobytes()
        except OverflowError:  # No vocabulary has such an id, so the request will be skipped.
            return bytes(ID_BYTES * len(piece))
    return text_of(piece).encode(errors="replace")


def weights_of(data: bytes, *, ids: bool) -> NDArray[np.float32]:
    """Each byte's share of a token. Only the proportions matter: a tokenized sample gives the scale."""
    if ids:
        return np.full(len(data), 1 / ID_BYTES, np.float32)
    pairs = np.ndarray(len(data), ">u2", b" " + data, strides=1)
    return _PAIR_WEIGHTS.take(pairs)
