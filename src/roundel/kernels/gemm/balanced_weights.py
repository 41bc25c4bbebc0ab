"""Equilibrates a weight matrix for Winograd's inner product, and declines one that does not suit.

That method's rounding errors follow the norms of a window and of a channel's weights, and those of
the plain sum follow its products. The two are alike if every channel weighs every input about
equally, once each row and each column has been scaled. They are not for a sparse or banded matrix,
such as a mel filter bank, in which a channel can ignore inputs far larger than those that it reads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel.ir import Array

#: A weight this far below its channel's root mean square all but ignores its input. About 1% of
#: normally distributed weights are, and no channel may have more than this share of them.
_NEGLIGIBLE, _MAX_NEGLIGIBLE_SHARE = 2.0**-6, 0.25
_MAX_EXPONENT = 110
#: Pieces of this many weights stay in the cache between passes.
_PIECE = 1 << 16


class Balance(NamedTuple):
    """Powers of two. A weight is its channel's scale, times its input's, times a number near 1."""

    channel_scales: Array
    #: Their signs are random, so that the products of paired inputs cancel rather than pile up.
    input_scales: Array

    def applied(self, weights: Array, channels: slice) -> Array:
        """Returns these channels of a [channel, input] matrix, divided by the scales."""
        balanced = weights[channels] * _inverse(self.channel_scales[channels, np.newaxis])
        balanced *= _inverse(self.input_scales)
        return np.asarray(balanced)


def balance(weights: Array) -> Balance | None:
    """Returns the scales of a [channel, input] matrix, or None if it is too uneven."""
    peaks, mean_squares = np.empty(len(weights), np.float32), np.zeros(weights.shape[1], np.float32)
    input_peaks = np.zeros_like(mean_squares)
    for channels in _pieces(weights):
        piece = np.abs(weights[channels])
        if not (greatest := piece.max(axis=1)).max() < 2.0**_MAX_EXPONENT:
            return None
        peaks[channels] = _power_of_two(greatest)
        piece *= _inverse(peaks[channels, np.newaxis])
        np.maximum(input_peaks, piece.max(axis=0), out=input_peaks)
        piece *= piece
        mean_squares += _inverse(piece.mean(axis=1)) @ piece / len(weights)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(mean_squares))
    # An input whose weights are too small to square must still be counted.
    sizes = np.where(mean_squares > 0, np.sqrt(mean_squares), input_peaks)
    rough = Balance(peaks, signs * _power_of_two(sizes))
    channel_scales = np.empty_like(peaks)
    for channels in _pieces(weights):
        squares = np.square(rough.applied(weights, channels))
        means = squares.mean(axis=1)
        negligible = np.count_nonzero(squares < _NEGLIGIBLE**2 * means[:, np.newaxis], axis=1)
        if negligible.max() > _MAX_NEGLIGIBLE_SHARE * weights.shape[1]:
            return None
        channel_scales[channels] = _power_of_two(peaks[channels] * np.sqrt(means))
    return rough._replace(channel_scales=channel_scales)


def _pieces(weights: Array) -> Iterator[slice]:
    rows = max(_PIECE // weights.shape[1], 1)
    return (slice(first, first + rows) for first in range(0, len(weights), rows))


def _power_of_two(sizes: Array) -> Array:
    """Rounds to the nearest power of two that has an inverse. Zero stays zero."""
    exponents = np.frexp(sizes * np.float32(0.5**0.5))[1].clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    return np.asarray(np.ldexp(np.sign(sizes), exponents))


def _inverse(scales: Array) -> Array:
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0))
