"""Splits int8 weights into a dense matrix that cannot saturate VPMADDUBSW, and sparse corrections.

That instruction sums two products of an unsigned input and a signed weight in int16. Whatever the
inputs, the sum fits if the positive weights total at most 128, and so do the negative ones. Nearly
all pairs of trained weights do, and often the pairs of two consecutive K steps together.

A word is the four weights of one channel in one K step. Where a word could saturate, its odd bytes
move to a correction. Where two words together could, so does the second word.
"""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array

_MAX_TOTAL = 128
_EVEN_BYTES = 0x00FF00FF
#: Pieces of this many words stay in the cache between passes.
_PIECE = 1 << 15


class Corrections(NamedTuple):
    """Parts of words, as int32. They and the dense matrix have no nonzero byte in common."""

    channels: Array
    steps: Array
    words: Array

    def removed_from(self, words: Array) -> Array:
        """Returns the dense matrix."""
        dense = words.copy()
        np.bitwise_xor.at(dense, (self.channels, self.steps), self.words)
        return dense


def corrections_for(words: Array, summed_steps: int) -> Corrections:
    """Finds what must leave [channel, step] words, if one or two steps are summed in int16."""
    rows = max(_PIECE // words.shape[1], 1)
    found = [
        (first * words.shape[1] + places, parts)
        for first in range(0, len(words), rows)
        for places, parts in _saturating(words[first : first + rows].reshape(-1), summed_steps)
    ]
    places, parts = map(np.concatenate, zip(*found, strict=True))
    channels, steps = np.divmod(places, words.shape[1])
    return Corrections(channels, steps, parts)


def _saturating(words: Array, summed_steps: int) -> list[tuple[Array, Array]]:
    """Returns the places and the parts of the words that must leave a flat array."""
    pairs = words.view(np.int16)
    even, odd = (pairs << 8) >> 8, pairs >> 8
    sums = even + odd
    # Two weights of opposite signs never saturate, and never sum to more than the limit.
    is_split = _either(np.abs(sums) > _MAX_TOTAL)
    split = np.flatnonzero(is_split)
    found = [(split, words[split] & ~_EVEN_BYTES)]
    if summed_steps == 2:
        # Twice the greater of the positive and the negative total is sum(|w|) + |sum(w)|.
        doubled = _with_next_step(np.abs(even) + np.abs(odd)) + np.abs(_with_next_step(sums))
        second = 2 * np.flatnonzero(_either(doubled > 2 * _MAX_TOTAL)) + 1
        found.append(
            (second, np.where(is_split[second], words[second] & _EVEN_BYTES, words[second]))
        )
    return found


def _either(of_pairs: Array) -> Array:
    """Returns, for each word, whether a condition holds for either of its pairs."""
    return np.asarray(of_pairs.view(np.uint16) != 0)


def _with_next_step(of_pairs: Array) -> Array:
    """Adds each even step's two int16 to those of the next step."""
    first, second = (of_pairs.view(np.int32)[n::2].copy().view(np.int16) for n in range(2))
    return np.asarray(first + second)
