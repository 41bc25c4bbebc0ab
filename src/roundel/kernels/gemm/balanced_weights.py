"""Equilibrates a weight matrix for Winograd's inner product or Strassen's method, or declines.

Their rounding errors follow the norms of a window and of a channel's weights, and those of
the plain sum follow its products. The two are alike if every channel weighs every input about
equally, once each row and each column has been scaled. They are not for a sparse or banded matrix,
such as a mel filter bank, in which a channel can ignore inputs far larger than those that it reads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.view import View
from roundel.lang import F32, I32, Value, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand

#: A weight this far below its channel's root mean square all but ignores its input. About 1% of
#: normally distributed weights are, and no channel may have more than this share of them.
_NEGLIGIBLE, _MAX_NEGLIGIBLE_SHARE = 2.0**-6, 0.25
_MAX_EXPONENT = 110
#: Pieces of this many weights stay in the cache between passes.
_PIECE = 1 << 16
#: Inputs shrink by this, or the largest floats would overflow among weights that were scaled up.
_HEADROOM = np.float32(2**12)
#: A window whose sum of squares lies between these can be scaled with no overflow or underflow.
_SCALABLE = 2.0**-100, 2.0**100
_EXPONENT_BITS, _BITS_OF_ONE = 0x7F800000, 0x3F800000


@Formula
def _rescaled(_: Isa, x: Value, scale: Value, bias: Operand) -> Value:
    return x.muladd(scale, bias)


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

    @property
    def input_factors(self) -> View:
        """What a kernel multiplies each input by."""
        return View.constant(self.input_scales / _HEADROOM)

    def rescaled(self, sums: Expression, bias: View | None) -> Expression:
        """Returns the layer's sums, given those of the balanced weights."""
        return _rescaled(sums, View.constant(self.channel_scales * _HEADROOM), bias or 0.0)


def scale_for(squares: Value, count: int) -> tuple[Value, Value, Value]:
    """Returns whether inputs with this sum of squares can be scaled, their scale, and its inverse.

    The scale is a power of two near their root mean square, or else 1.
    """
    is_scalable = (squares > _SCALABLE[0]) & (squares < _SCALABLE[1])
    # Halving the exponent takes the square root.
    size = (((squares * (2 / count)).bitcast(I32) + _BITS_OF_ONE) >> 1) & _EXPONENT_BITS
    bits = select(is_scalable, size, _BITS_OF_ONE)
    return is_scalable, bits.bitcast(F32), (2 * _BITS_OF_ONE - bits).bitcast(F32)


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
