"""Implements gemmlowp's int16 logistic and tanh, for LiteRT's LSTM. Results are in Q0.15."""

from math import exp

import numpy as np

from roundel.ir import Array
from roundel.ops.numerics.fixed_point import rounding_shift, to_fixed

ONE = 2**15 - 1


def _times(a: Array, b: Array | int) -> Array:
    return np.asarray(np.right_shift(a * b + 2**14, 15))


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, -ONE - 1, ONE))


def _exp_of_negative(x: Array, fraction_bits: int) -> Array:
    quarter = 1 << fraction_bits - 2
    # x = whole quarters + a remainder in [-1/4, 0), which a series around -1/8 handles.
    remainder = (x & (quarter - 1)) - quarter
    offset = (remainder << 15 - fraction_bits) + 2**12
    square = _times(offset, offset)
    higher = rounding_shift(_times(square, square), 2) + _times(square, offset)
    series = offset + rounding_shift(_times(higher, to_fixed(1 / 3, 15)) + square, 1)
    centre = to_fixed(exp(-1 / 8), 15)
    result = _saturated(centre + _times(series, centre))
    for bit in range(17 - fraction_bits):
        scaled = _times(result, to_fixed(exp(-(2.0**bit) / 4), 15))
        result = np.where((remainder - x) & (quarter << bit), scaled, result)
    return result


def _two_over_one_plus(x: Array) -> Array:
    """Returns 2 / (1 + x) in Q2.13, by three Newton iterations."""
    half = (x + ONE + 1) >> 1
    estimate = to_fixed(48 / 17, 13) + _times(half, to_fixed(-32 / 17, 13))
    for _ in range(3):
        estimate = estimate + (_times(estimate, 2**13 - _times(half, estimate)) << 2)
    return estimate


def logistic(x: Array) -> Array:
    """Returns the logistic function of x, which is in Q3.12."""
    upper = _saturated(_two_over_one_plus(_exp_of_negative(-np.abs(x), 12)) << 1)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**14)


def tanh(x: Array, fraction_bits: int) -> Array:
    power = _exp_of_negative(-np.abs(x), fraction_bits - 1)
    return np.asarray(np.sign(x) * _saturated((_two_over_one_plus(power) - 2**13) << 2))
