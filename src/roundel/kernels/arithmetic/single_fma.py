"""Requantizes by one float multiply-add that rounds down, where that is proved exact.

A channel's output is a staircase of at most 255 steps. A line reproduces it if it passes through
every step, and nearly always some line with a float32 slope does. There are two forms:

- `fma_of_bits` converts nothing. The bias carries a float's exponent, so the accumulator's bits are
  a float already, and the addend leaves the result in the sum's low bits. Both are whole numbers,
  so the line's fractional offset comes from searching for a bias that happens to give it.
- `fma_of_floats` converts to float and back. It can give negative accumulators their own offset,
  as rounding ties away from zero needs.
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
)
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.lang import F32, I16, I32, Value, select
from roundel.lang.libm.float_bits import ROUNDER, rounded_integer
from roundel.lang.targets import Isa

#: From here to twice this, consecutive floats are consecutive integers, and so are their bits.
_BINADE = 2**23
_BINADE_BITS = int(np.float32(_BINADE).view(np.int32))
#: Slopes are multiples of this, so that float64 holds every point of a line exactly.
_SLOPE_UNIT = 2.0**-42
#: The search for a bias tries this many at a time, for the channels that still lack one.
_SEARCH_ROUNDS = 64, 128, 256, 512, 2048, 8192, 32768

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
def fma_of_floats(
    isa: Isa, x: Value, to_unsigned: int, slope: Value, offset: Value, *negative: Value
) -> Value:
    if negative:
        zero, negative_offset = negative
        offset = select(x < zero.to(x.type), negative_offset, offset)
    whole = (value.resized(isa.lanes) for value in (x.to(F32), slope, offset))
    return isa.floor_muladd(*whole).to(I32).resized(x.lanes) - to_unsigned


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
        starts = -((constant - column * stairs.divisor) // stairs.mantissa)
        return cls(column, np.clip(starts, least, greatest + 1).astype(float), least, greatest)

    def offset_range(self, channels: Array, slopes: Array) -> tuple[Array, Array]:
        """Returns the half-open range of offsets for which floor(x * slope + offset) is right."""
        starts = self.starts[:, channels]
        offsets = self.levels - starts * slopes
        least, greatest = self.least[channels], self.greatest[channels]
        lower = np.where(starts <= greatest, offsets, -np.inf).max(axis=0)
        upper = np.where(starts > least, offsets, np.inf).min(axis=0) + slopes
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
    """Fits floor((x + bias) * slope + offset), with an offset for each side of zero."""

    def solve(channels: Array, slopes: Array) -> tuple[Array, Array]:
        lower, upper = np.array([s.offset_range(channels, slopes) for s in sides]).swapaxes(0, 1)
        middle = np.where(
            np.isfinite(lower), lower, np.where(np.isfinite(upper), upper - slopes, 0)
        )
        middle += np.minimum(upper - middle, slopes) / 2
        # The bias takes most of the offset, and the float that is left is small and precise. A
        # gentle line cannot be moved far, so it is moved to a level that it reaches.
        level = np.where(slopes * _BINADE < 256, stairs.first_level[channels] + 1, 0)
        biases = np.round(
            (middle[np.argmin(upper - lower, axis=0), range(len(slopes))] - level) / slopes
        )
        moved = biases * slopes
        offsets = (middle - moved).astype(np.float32)
        fits = (offsets >= lower - moved) & (offsets < upper - moved)
        for side, is_right in zip(sides, fits, strict=True):
            # Every accumulator at a step must be exact as a float.
            ends = side.starts[[0, -1]][:, channels] + biases
            is_empty = side.least[channels] > side.greatest[channels]
            is_right &= is_empty | (np.abs(ends) < 2 * _BINADE).all(axis=0)
        return fits.all(axis=0), np.array([biases, *offsets])

    least, greatest = sides[-1].least, sides[0].greatest
    # A constant channel is brought near zero, where a kernel may sum it in floats.
    numbers = np.array([-least, *[stairs.first_level] * len(sides)], float)
    if (slopes := _fit(stairs, solve, numbers)) is None:
        return None
    added = numbers[0].astype(np.int64)
    if (np.abs(np.array([least, greatest]) + added) * np.maximum(slopes, 0.5)).max() >= 2**30:
        return None
    floats = parameters(np.float32, slopes, *numbers[1:])
    negative = [*parameters(np.int32, added), floats.pop()] if len(sides) > 1 else []
    return added, fma_of_floats(shift(added), stairs.to_unsigned, *floats, *negative)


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
        return add(accumulators, *parameters(np.int32, offset))

    least, greatest = np.reshape(limits, (2, 1))
    if isa.has_fma_round_down and (
        proved := fma_requant(isa, requantizer, least, greatest, to_unsigned, input_offset)
    ):
        return proved[1]
    return single_shift_requant(isa, requantizer, least, greatest, to_unsigned, accumulators)
