"""Unquoted YAML values. YAML 1.1 reads 0512 as 330 and 1:30 as 90, and forgets that 0.2 was typed 0.20."""

import math
from contextlib import suppress
from functools import partial


class Word(str):
    """Unquoted text, such as `no`, which some keys take as a switch."""


class _Spelled:
    """A number whose `str` is what was typed, for the keys that take text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Int(_Spelled, int):
    pass


class _Float(_Spelled, float):
    pass


def unquoted(text: str) -> bool | int | float | Word:
    """A leading zero changes nothing: only `0o`, `0x` or `0b` names another base."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for read in (_Int, partial(_Int, base=0), _Float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := read(text)):
                number.text = text
                return number
    return Word(text)
