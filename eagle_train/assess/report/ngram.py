"""N-gram drafting, which needs no head: copy what followed the same tokens earlier."""

from collections.abc import Sequence

LONGEST, SHORTEST = 4, 2
"""vLLM's `prompt_lookup_max` and `prompt_lookup_min`."""


def ngram_rounds(tokens: Sequence[int], prompt_length: int, k: int) -> list[int]:
    """The drafts accepted in each pass of the target. A pass for which nothing matched counts, with none."""
    text, known, rounds = "".join(map(chr, tokens)), prompt_length + 1, []
    while known < len(text):
        accepted = 0
        for size in range(min(LONGEST, known - 1), SHORTEST - 1, -1):
            if (at := text.find(text[known - size : known], 0, known - 1)) >= 0:
                drafts = text[at + size : min(at + size + k, known)]
                while accepted < len(drafts) and text.startswith(drafts[: accepted + 1], known):
                    accepted += 1
                break
        rounds.append(accepted)
        known += accepted + 1
    return rounds
