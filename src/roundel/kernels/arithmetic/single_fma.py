"""Requantizes by one float multiply-add with directed rounding, where that is proved exact.

A channel's output is a staircase of at most 255 steps. A line reproduces it if it passes through
every step, and nearly always some line with a float32 slope does. There are two forms:

- `fma_of_bits` converts nothing. The bias carries a float's exponent, so the accumulator's bits are
  a float already, and the addend leaves the result in the sum's low bits. Both are whole numbers,
  so the line's fractional offset comes from searching for a bias that happens to give it.
- `fma_of_floats` converts to float and back. It mirrors the line for negative accumulators, as
  rounding ties away from zero needs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.arithmetic.requantize import (
    Requantizer,
    Staircase,
    bounded,
    float_requant,
    parameters,
    single_shift_requant,
    with_zero_point,
)
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.lang import F32, I16, I32, Value
from roundel.lang.libm.float_bits import ROUNDER, rounded_integer, times_sign_of
from roundel.lang.targets import Isa

#: From here to twice this, consecutive floats are consecutive integers, and so are their bits.
_BINADE = 2**23
_BINADE_BITS = int(np.float32(_BINADE).view(np.int32))
#: Slopes are multiples of this, so that float64 holds every point of a line exactly.
_SLOPE_UNIT = 2.0**-42
#: The search for a bias tries this many at a time, for the channels that still lack one.
_SEARCH_ROUNDS = 32, 64, 128, 256, 512, 2048, 8192, 32768

#: Returns the accumulators plus an offset for each channel.
ShiftAccumulators = Callable[[Array], Expression]


@Formula
def fma_of_bits(isa: Isa, x: Value, slope: Value, addend: Value) -> Value:
    whole = (value.resized(isa.lanes) for value in (x.bitcast(F32), slope, addend))
    return isa.floor_muladd(*whole).resized(x.lanes)


@Formula
def from_low_bits(_: Isa, total: Value, to_unsigned: int, fits_int16: bool) -> Value:
    """Reads an integer that has `ROUNDER` added. If it fits int16, `Narrowing` just truncates."""
    return rounded_integer(total) - to_unsigned


@Formula
def fma_of_floats(isa: Isa, x: Value, is_signed: bool, slope: Value, offset: Value) -> Value:
    position, slope, offset = (value.resized(isa.lanes) for value in (x.to(F32), slope, offset))
    offset = times_sign_of(offset, position) if is_signed else offset
    return isa.truncating_muladd(position, slope, offset).to(I32).resized(x.lanes)


class _Steps(NamedTuple):
    """The part of each channel's staircase that lies from `least` to `greatest`."""

    levels: Array
    #: [level, channel]: the first accumulator in range that gives the level, or one past the range.
    starts: Array
    least: Array
    greatest: Array

    @classmethod
    def of(
        cls, stairs: Staircase, constant: Array, levels: range, least: Array, greatest: Array
    ) -> "_Steps":
        column = np.array(levels)[:, np.newaxis]
        # These matrices are large enough that allocating more of them would slow compiling.
        starts = column * stairs.divisor
        starts += stairs.mantissa - 1 - constant
        starts //= stairs.mantissa
        starts = np.clip(starts, least, greatest + 1, out=starts).astype(np.int32)
        return cls(column, starts, least, greatest)

    def offset_range(self, channels: Array, slopes: Array) -> tuple[Array, Array]:
        """Returns the half-open range of offsets for which floor(x * slope + offset) is right."""
        starts = self.starts.take(channels, axis=1)
        offsets = starts * -slopes
        offsets += self.levels
        least, greatest = (end[channels].astype(np.int32) for end in (self.least, self.greatest))
        lower = offsets.max(axis=0, where=starts <= greatest, initial=-np.inf)
        upper = offsets.min(axis=0, where=starts > least, initial=np.inf) + slopes
        is_empty = least > greatest
        return np.where(is_empty, -np.inf, lower), np.where(is_empty, np.inf, upper)


#: Given channels and their slopes, returns which have a line, and its numbers as [number, channel].
_Solver = Callable[[Array, Array], tuple[Array, Array]]


def _fit(stairs: Staircase, solve: _Solver, numbers: Array) -> Array | None:
    """Fills in the `numbers` of varying channels, and returns the slopes, or None if any fails."""
    nearest = (stairs.mantissa / stairs.divisor).astype(np.float32)
    slopes, channels = np.zeros(len(nearest)), np.flatnonzero(~stairs.is_constant)
    for candidates in (nearest, *(np.nextafter(nearest, np.float32(end)) for end in (0, np.inf))):
        slopes[channels] = np.round(candidates[channels].astype(float) / _SLOPE_UNIT) * _SLOPE_UNIT
        is_solved, numbers[:, channels] = solve(channels, slopes[channels])
        if not len(channels := channels[~is_solved]):
            return slopes
    return None


def _by_bits(
    stairs: Staircase, steps: _Steps, shift: ShiftAccumulators
) -> tuple[Array, Expression] | None:
    """Fits floor((x + bias) * slope - whole), with every step of x + bias in one binade."""

    def solve(channels: Array, slopes: Array) -> tuple[Array, Array]:
        lower, upper = steps.offset_range(channels, slopes)
        least_bias = _BINADE + 1 - steps.starts[0, channels]
        most_bias = 2 * _BINADE - steps.starts[-1, channels]
        found, is_solved = np.zeros((2, len(channels))), np.zeros(len(channels), bool)
        first = np.ceil(least_bias * slopes - lower)
        for count in _SEARCH_ROUNDS:
            (rest,) = np.nonzero(
                ~is_solved & (lower < upper) & (first + lower < most_bias * slopes)
            )
            if not len(rest):
                break
            wholes = first[rest] + np.arange(count)[:, np.newaxis]
            biases = np.ceil((wholes + lower[rest]) / slopes[rest])
            offsets = biases * slopes[rest] - wholes
            fits = (offsets >= lower[rest]) & (offsets < upper[rest])
            best = fits.argmax(axis=0), np.arange(len(rest))
            found[:, rest], is_solved[rest] = (biases[best], wholes[best]), fits[best]
            first += count
        return is_solved & (found[0] >= least_bias) & (found[0] <= most_bias), found

    numbers = np.array([_BINADE - steps.least, -stairs.first_level], float)
    if (slopes := _fit(stairs, solve, numbers)) is None:
        return None
    added, addends = numbers[0].astype(np.int64) + (_BINADE_BITS - _BINADE), ROUNDER - numbers[1]
    # Outside the binade the line bends, but it keeps rising while all these floats are positive.
    ends = np.array([steps.least, steps.greatest]) + added
    if np.abs(ends - _BINADE_BITS).max() > 2**28 or addends.min() <= 0:
        return None
    reach = np.abs(ends.astype(np.int32).view(np.float32) * slopes + addends - ROUNDER).max()
    total = fma_of_bits(shift(added), *parameters(np.float32, slopes, addends))
    return added, from_low_bits(total, stairs.to_unsigned, bool(reach < I16.limits[1]))


def _by_floats(
    stairs: Staircase, sides: list[_Steps], shift: ShiftAccumulators
) -> tuple[Array, Expression] | None:
    """Fits trunc(x * slope + offset), where a second side, below zero, negates the offset."""
    zero, is_signed = stairs.zero, len(sides) > 1

    def solve(channels: Array, slopes: Array) -> tuple[Array, Array]:
        lower, upper = (end - zero for end in sides[0].offset_range(channels, slopes))
        if is_signed:
            # Below zero, truncating is a ceiling, which mirrors the range of a floor's offsets.
            below, above = sides[1].offset_range(channels, slopes)
            lower = np.maximum(lower, zero + 1 - above).clip(0)
            upper = np.minimum(upper, zero + 1 - below)
        offsets = (lower + np.minimum(upper - lower, slopes) / 2).astype(np.float32)
        return (offsets >= lower) & (offsets < upper), offsets[np.newaxis]

    least, greatest = sides[-1].least, sides[0].greatest
    # Every accumulator at a step must be exact as a float.
    steps = np.array([sides[-1].starts[0], sides[0].starts[-1]]).clip(least, greatest + 1)
    if not (stairs.is_constant | (np.abs(steps) < 2 * _BINADE)).all():
        return None
    offsets = np.array([stairs.first_level - zero], float)
    if (slopes := _fit(stairs, solve, offsets)) is None:
        return None
    # A constant channel starts from zero, so its offset keeps its sign and floats can sum it.
    added = np.where(stairs.is_constant, -least, 0)
    if (np.abs(np.array([least, greatest]) + added) * np.maximum(slopes, 0.5)).max() >= 2**30:
        return None
    quantized = fma_of_floats(shift(added), is_signed, *parameters(np.float32, slopes, offsets))
    zero_point = zero - stairs.to_unsigned
    return added, with_zero_point(quantized, zero_point, stairs.to_unsigned, fits_int16=False)


def fma_requant(
    isa: Isa,
    requantizer: Requantizer,
    least: Array,
    greatest: Array,
    to_unsigned: int,
    shift: ShiftAccumulators = lambda _: RESULT,
) -> tuple[Array, Expression] | None:
    """Returns the cheapest exact form in floats, if any. See `float_requant`, the last resort."""
    stairs = Staircase.of(requantizer, least, greatest, to_unsigned)
    if stairs is None or stairs.low == stairs.high:
        return None
    low, zero, high = stairs.low, stairs.zero, stairs.high
    if low < zero:
        positive = range(min(zero, high), high + 1), np.maximum(least, 0), greatest
        negative = range(low + 1, min(zero + 1, high) + 1), least, np.minimum(greatest, -1)
        sides = [
            _Steps.of(stairs, stairs.constant, *positive),
            _Steps.of(stairs, stairs.negative_constant, *negative),
        ]
    else:
        sides = [_Steps.of(stairs, stairs.constant, range(low + 1, high + 1), least, greatest)]
    # Without a byte dot product, kernels may sum in floats, which the exponent would prevent.
    proved = _by_bits(stairs, sides[0], shift) if len(sides) == 1 and isa.dot_input else None
    if proved := proved or _by_floats(stairs, sides, shift):
        return proved[0], bounded(proved[1], requantizer.bounds)
    return float_requant(requantizer, least, greatest, to_unsigned, shift)


def cheapest_requant(
    isa: Isa, requantizer: Requantizer, accumulators: Expression, limits: Array, to_unsigned: int
) -> Expression | None:
    """Returns the cheapest exact form, if any, for unbiased accumulators within `limits`."""

    def input_offset(offset: Array) -> Expression:
        return add(accumulators, *parameters(np.int32, offset)) if offset.any() else accumulators

    least, greatest = np.reshape(limits, (2, 1))
    if isa.has_fma_round_down and (
        proved := fma_requant(isa, requantizer, least, greatest, to_unsigned, input_offset)
    ):
        return proved[1]
    return single_shift_requant(isa, requantizer, least, greatest, to_unsigned, accumulators)
