"""Implements TFLite's fixed-point logarithm, inverse square root and interpolated tables."""

from collections.abc import Callable

import numpy as np

from roundel.ir import Array
from roundel.ops.numerics.fixed_point import (
    INT32_MAX,
    bit_length,
    reciprocal_of_one_plus,
    round_half_away,
    rounding_shift,
    saturating_shift_left,
    to_fixed,
)
from roundel.ops.numerics.fixed_point import doubling_high_multiply as times

ROOT_HALF = to_fixed(0.5**0.5)
FOURTH_ROOT_HALF = to_fixed(0.5**0.25)
LOG_TWO = to_fixed(0.6931471805599453)
#: The coefficients of a Padé approximant of the logarithm about `FOURTH_ROOT_HALF`.
CUBIC, QUADRATIC, LINEAR = (to_fixed(2**0.25 * share) for share in (11 / 240, 1 / 20, 1 / 4))
CONSTANT = to_fixed(2**0.75 - 2**0.25)


def _shifted_down(x: Array, bits: Array) -> Array:
    """Shifts right, or left if `bits` is negative."""
    return np.asarray((x >> np.maximum(bits, 0)) << np.maximum(-bits, 0))


def leading_bits(x: Array) -> Array:
    """Normalizes a positive number, by shifting it until it has 31 bits."""
    return _shifted_down(x, bit_length(x) - 31)


def log_of_sum(total: Array) -> Array:
    """Returns the logarithm in Q.26 of a number in Q.19 that is at least one."""
    excess = np.maximum(bit_length(total) - 31, 0)
    x = total >> excess
    # x = r * 2**(n / 2), with r from the root of a half to one. One of these two ways finds it.
    bits, fewer = bit_length(x), bit_length(times(x, ROOT_HALF))
    odd = saturating_shift_left(times(leading_bits(x), ROOT_HALF), 1)
    r = np.minimum(odd, np.minimum(x << (31 - fewer), INT32_MAX))
    quarters = np.maximum(4 * (bits - 20) + 1, 4 * (fewer - 19) - 1) + 4 * excess
    middle, q = (r + FOURTH_ROOT_HALF + 1) >> 1, 2 * (r - FOURTH_ROOT_HALF)
    square = times(q, q)
    above = times(q, r) + times(times(q, square), CUBIC)
    below = times(middle, CONSTANT + q + times(square, QUADRATIC)) + times(q, LINEAR)
    fraction = times(rounding_shift(above, 6), reciprocal_of_one_plus(below))
    return np.asarray(2 * (times(quarters << 23, LOG_TWO) + fraction))


def inverse_root(x: Array) -> tuple[Array, Array]:
    """Returns 1 / sqrt(x) as a mantissa in Q0.31 and a right shift. Zero counts as one."""
    x = np.maximum(x, 1)
    # Shifted by pairs of bits to 28 or 29 of them, for five steps of Newton's method in Q3.28.
    pairs = (bit_length(x) - 28) >> 1
    half = rounding_shift(_shifted_down(x, 2 * pairs) >> 1, 1)
    estimate = np.full_like(x, 1 << 28)
    for _ in range(5):
        cube = saturating_shift_left(times(times(estimate, estimate), estimate), 6)
        estimate = saturating_shift_left(times(estimate, 3 << 27) - times(half, cube), 3)
    mantissa = times(estimate, ROOT_HALF) << np.maximum(-11 - pairs, 0)
    return np.where(x > 1, mantissa, INT32_MAX), np.maximum(pairs + 11, 0)


def int16_table(function: Callable[[Array], Array], start: float, stop: float) -> Array:
    """Returns a lookup table of 513 samples in Q0.15, each biased to halve the midpoint error."""
    samples = function(np.linspace(start, stop, 1025)).astype(np.float32) * np.float32(2**15)
    table = round_half_away(samples[::2])
    chords = round_half_away((samples[2::2] + table[:-1].astype(np.float32)) / np.float32(2))
    table[:-1] -= round_half_away((chords - round_half_away(samples[1::2])) / 2)
    return np.asarray(np.minimum(table, 2**15 - 1), np.int64)


def interpolate(table: Array, position: Array) -> Array:
    """Interpolates linearly in a `int16_table`, at positions that are clamped to uint16."""
    entry, fraction = np.divmod(np.clip(position, 0, 2**16 - 1), 128)
    return np.asarray(table[entry] + (((table[entry + 1] - table[entry]) * fraction + 64) >> 7))
