"""Implements TFLite's integer activation functions bit for bit, by fixed point or lookup table.

Each takes quantized values minus their zero point, and returns values that are not yet clamped.
"""

from collections.abc import Callable
from functools import cache
from math import log2

import numpy as np

from roundel.ir import Array
from roundel.ops.numerics.fixed_point import (
    INT32_MAX,
    Multiplier,
    exp_of_negative,
    reciprocal_of_one_plus,
    round_half_away,
    rounding_shift,
    saturating_shift_left,
    two_over_one_plus,
)

_INT16_MIN, _INT16_MAX = -(2**15), 2**15 - 1


def is_near_power_of_two(scale: float, exponent: int) -> bool:
    return abs(log2(scale) - exponent) < 1e-3


def _size_in_q4(x: Array, scale: float) -> tuple[Array, Array]:
    """Returns the magnitude of x * scale in Q4.27, and where it is too large for that format."""
    multiplier = Multiplier.of(scale * 2**27)
    beyond = np.abs(x) >= int(15 * 2.0 ** (27 - int(multiplier.exponent[0])))
    return np.abs(multiplier.apply(np.where(beyond, 0, x))), beyond


def logistic_int8(x: Array, scale: float) -> Array:
    """Returns the logistic function of int8 values, in 256ths."""
    size, beyond = _size_in_q4(x, scale)
    upper = np.where(beyond, INT32_MAX, reciprocal_of_one_plus(exp_of_negative(-size, 4)))
    return rounding_shift(np.where(x < 0, INT32_MAX - upper, upper), 23)


def tanh_int8(x: Array, scale: float) -> Array:
    """Returns the tanh of int8 values, in 128ths."""
    size, beyond = _size_in_q4(x, scale)
    # Read with one more integer bit, the size is doubled.
    upper = saturating_shift_left(two_over_one_plus(exp_of_negative(-size, 5)) - 2**29, 2)
    return np.asarray(np.sign(x) * rounding_shift(np.where(beyond, INT32_MAX, upper), 24))


@cache
def logistic_table() -> Array:
    """Returns the logistic table at each 24th in Q0.16, biased by half the interpolation error."""
    knot, middle, following = (
        2**16 / (1 + np.exp(-(np.arange(256) + part) / 24)) for part in (0, 0.5, 1)
    )
    knots = np.round(knot + (middle - (knot + following) / 2) / 2).astype(np.int64)
    return np.append(knots[:-1], 2**16 - 1)


def table_position(scale: float, bits: int) -> tuple[int, int]:
    """Returns the factor and the rounding shift that take x to a table with knots 2**bits apart."""
    for exponent in (-12, -11)[: 10 - bits]:
        scale = 2.0**exponent if is_near_power_of_two(scale, exponent) else scale
    factor, shift = scale * 3 * 4096, 0
    while factor <= _INT16_MAX / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return int(factor), shift


def _interpolate_logistic(x: Array, scale: float, bits: int, beyond: int) -> tuple[Array, Array]:
    """Returns the logistic of abs(x) in Q0.(16 + bits), and where x counts as negative."""
    factor, shift = table_position(scale, bits)
    position = (x * factor + (1 << shift >> 1)) >> shift
    knot, fraction = np.divmod(np.abs(position), 1 << bits)
    low, high = (logistic_table().take(knot + side, mode="clip") for side in (0, 1))
    return np.where(knot >= 255, beyond, (low << bits) + fraction * (high - low)), position < 0


def logistic_int16(x: Array, scale: float) -> Array:
    """Returns the logistic function of int16 values, in Q0.15."""
    upper, negative = _interpolate_logistic(x, scale, 9, _INT16_MAX << 10)
    return np.asarray((np.where(negative, 2**25 - 1 - upper, upper) + 2**9) >> 10)


def tanh_int16(x: Array, scale: float) -> Array:
    """Returns the tanh of int16 values, in Q0.15."""
    upper, negative = _interpolate_logistic(x, scale, 8, (2**16 - 1) << 8)
    return np.asarray((np.where(negative, 2**23 - 1 - upper, upper - 2**23) + 2**7) >> 8)


def interpolated(
    function: Callable[[Array], Array], x: Array, scale: float, output_scale: float
) -> Array:
    """Maps int16 to int16 by linear interpolation in a 513-entry table computed in float32."""
    ends = np.array([_INT16_MIN, _INT16_MAX], np.float32)
    (first, last), (lowest, highest) = ends * np.float32(scale), ends * np.float32(output_scale)
    width, steps_in_one = (last - first) / 512, 2**16 / (highest - lowest)
    places = first + np.arange(513, dtype=np.float32) * width

    def rounded(quantized: Array) -> Array:
        return round_half_away(quantized).astype(np.float32)

    exact, middle = (function(at) * steps_in_one for at in (places, places[:-1] + width / 2))
    knots = rounded(exact[:-1])
    excess = rounded((exact[1:] + knots) / 2) - rounded(middle)
    # An infinite knot saturates, whatever its chord does.
    knots -= np.nan_to_num(rounded(excess / 2), posinf=0, neginf=0)
    knots = np.append(knots, rounded(function(np.array([last])) * steps_in_one))
    table = np.clip(np.nan_to_num(knots), _INT16_MIN, _INT16_MAX).astype(np.int64)
    low, high = (table[(x >> 7) + 256 + side] for side in (0, 1))
    return np.asarray(low + (((high - low) * (x & 127) + 64) >> 7))


def hard_swish_8bit(x: Array, scale: float, output_scale: float) -> Array | None:
    """Computes 8-bit HARD_SWISH in 16-bit arithmetic. Returns None if the scales do not fit."""

    def narrowed(factor: np.float32) -> tuple[int, int]:
        mantissa, exponent = (int(part[0]) for part in Multiplier.of(factor))
        return min((mantissa + 2**15) >> 16, _INT16_MAX), exponent

    def saturated(wide: Array) -> Array:
        return np.asarray(np.clip(wide, _INT16_MIN, _INT16_MAX))

    fine, fine_scale = x << 7, np.float32(scale) / 128
    if not (fine_scale < output_scale and scale < 2**20):
        return None
    mantissa, exponent = narrowed(fine_scale / np.float32(3 / 2**15))
    # The last bit of a left shift comes after the product, so only true saturation shows.
    gate = (saturated(fine << max(exponent - 1, 0)) * mantissa + 2**14) >> 15
    gate = saturated(gate * 2) if exponent > 0 else rounding_shift(gate, -exponent)
    mantissa, exponent = narrowed(fine_scale / np.float32(output_scale))
    product = ((gate + 2**15) >> 1) * ((fine * mantissa + 2**14) >> 15)
    return rounding_shift(np.sign(product) * (np.abs(product) >> 15), max(-exponent, 0))
