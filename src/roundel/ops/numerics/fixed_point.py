"""Implements gemmlowp's fixed-point arithmetic and requantization, as tflite-micro uses them.

Arrays hold int32 values in int64, which leaves room for the products.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from roundel.ir import Array

INT32_MAX = 2**31 - 1
#: Shifted left this far, any integer but zero already saturates every 8- or 16-bit output.
MAX_LEFT_SHIFT = 30
#: A left shift saturates here, which leaves room to add a zero point without overflow.
_MAX_SHIFTED = 2**31 - 2**17
#: A left shift of a 64-bit number saturates here.
WIDE_LIMIT = 2**61
#: Stands in for larger factors, including those that overflowed to infinity.
_MAX_FACTOR = 2.0**100


class Multiplier(NamedTuple):
    """Requantization multipliers: mantissa * 2 ** (exponent - 31), mantissa in [2**30, 2**31)."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: npt.ArrayLike) -> "Multiplier":
        """Quantizes real factors. Any below 2**-32 is zero, and large ones saturate `apply`."""
        factors = np.nan_to_num(np.array(real, np.float64, ndmin=1)).clip(-_MAX_FACTOR, _MAX_FACTOR)
        fraction, exponent = np.frexp(factors)
        mantissa = round_half_away(fraction * 2.0**31).astype(np.int64)
        carried = mantissa == 2**31
        mantissa, exponent = mantissa >> carried, exponent.astype(np.int64) + carried
        vanishes = exponent < -31
        return cls(np.where(vanishes, 0, mantissa), np.where(vanishes, 0, exponent))

    @classmethod
    def shift(cls, bits: int) -> "Multiplier":
        """Returns 2**-bits, which rounds only once: its mantissa keeps any number within 2**30."""
        return cls(np.array([INT32_MAX]), np.array([-bits]))

    @property
    def left_shift(self) -> Array:
        return np.asarray(self.exponent.clip(0, MAX_LEFT_SHIFT))

    @property
    def right_shift(self) -> Array:
        return np.asarray(np.maximum(-self.exponent, 0))

    @property
    def input_limits(self) -> tuple[Array, Array]:
        """The range that inputs are clamped to, so that the left shift cannot overflow."""
        grows, most = self.exponent > 0, _MAX_SHIFTED >> self.left_shift
        return np.where(grows, -most, -INT32_MAX - 1), np.where(grows, most, INT32_MAX)

    def saturates(self, largest: int) -> bool:
        """Checks whether inputs of up to this magnitude can pass `input_limits`."""
        return bool(self.input_limits[1].min() < min(largest, INT32_MAX))

    def apply(self, x: Array) -> Array:
        """Multiplies x by the factors along its last axis, rounding twice."""
        shifted = np.clip(wrap32(x), *self.input_limits) << self.left_shift
        scaled = doubling_high_multiply(shifted, self.mantissa)
        return rounding_shift(scaled, self.right_shift).reshape(np.shape(x))

    def apply_wide(self, x: Array) -> Array:
        """Works like `apply` for 64-bit x, which does not wrap. The result is within 2**30."""
        shifted = np.clip(x, -self.wide_limit, self.wide_limit) << self.left_shift
        # In two halves, so that neither product overflows.
        low = doubling_high_multiply(shifted & INT32_MAX, self.mantissa)
        scaled = rounding_shift((shifted >> 31) * self.mantissa + low, self.right_shift)
        return np.asarray(scaled.clip(-(2**30), 2**30)).reshape(np.shape(x))

    @property
    def wide_limit(self) -> Array:
        return np.asarray(WIDE_LIMIT >> self.left_shift)


def round_half_away(x: npt.ArrayLike) -> Array:
    wide = np.asarray(x, np.float64)
    return np.asarray(np.trunc(wide + np.copysign(0.5, wide)))


def wrap32(x: npt.ArrayLike) -> Array:
    """Wraps x as a 32-bit register does."""
    return np.asarray(x, np.int64).astype(np.int32).astype(np.int64)


def doubling_high_multiply(a: Array, b: Array | int) -> Array:
    """Returns a * b / 2**31 with ties rounded up: gemmlowp's SaturatingRoundingDoublingHighMul."""
    return np.asarray(np.minimum(np.right_shift(a * b + 2**30, 31), INT32_MAX))


def rounding_shift(x: Array, bits: Array | int) -> Array:
    """Returns x / 2**bits with ties rounded away from zero: gemmlowp's RoundingDivideByPOT."""
    half = np.left_shift(np.int64(1), bits) >> 1
    return np.asarray(np.sign(x) * ((np.abs(x) + half) >> bits))


def saturating_shift_left(x: Array, bits: int) -> Array:
    return np.asarray(np.clip(x << bits, -INT32_MAX - 1, INT32_MAX))


def to_fixed(real: float, fraction_bits: int = 31) -> int:
    return round(real * (1 << fraction_bits))


def bit_length(x: Array) -> Array:
    """Returns the number of significant bits in each non-negative number."""
    return np.asarray(np.frexp(x)[1], np.int64)


def exp_of_negative(x: Array, integer_bits: int = 5) -> Array:
    """Returns e**x in Q0.31 for x <= 0, which has up to five integer bits."""
    quarter = 1 << (29 - integer_bits)
    # x = whole quarters + a remainder in [-1/4, 0), which a series around -1/8 handles.
    remainder = (x & (quarter - 1)) - quarter
    offset = saturating_shift_left(remainder, integer_bits) + (1 << 28)
    square = doubling_high_multiply(offset, offset)
    cube = doubling_high_multiply(square, offset)
    fourth = doubling_high_multiply(square, square)
    third_of = doubling_high_multiply(rounding_shift(fourth, 2) + cube, to_fixed(1 / 3))
    series = offset + rounding_shift(third_of + square, 1)
    centre = to_fixed(np.exp(-1 / 8))
    result = centre + doubling_high_multiply(series, centre)
    for bit in range(integer_bits + 2):
        scaled = doubling_high_multiply(result, to_fixed(np.exp(-(2.0**bit) / 4)))
        result = np.where((remainder - x) & (quarter << bit), scaled, result)
    return np.where(x == 0, INT32_MAX, result)


def reciprocal_of_one_plus(x: Array) -> Array:
    """Returns 1 / (1 + x) for x in [0, 1), both in Q0.31."""
    return saturating_shift_left(two_over_one_plus(x), 1)


def two_over_one_plus(x: Array) -> Array:
    """Returns 2 / (1 + x) in Q2.29 for x in [0, 1) in Q0.31, by three Newton iterations."""
    half = (x + INT32_MAX + 1) >> 1
    estimate = to_fixed(48 / 17, 29) + doubling_high_multiply(half, to_fixed(-32 / 17, 29))
    for _ in range(3):
        error = (1 << 29) - doubling_high_multiply(half, estimate)
        estimate = estimate + saturating_shift_left(doubling_high_multiply(estimate, error), 2)
    return estimate
