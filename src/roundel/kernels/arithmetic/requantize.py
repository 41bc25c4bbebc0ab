"""Scaling 32-bit sums to 8 bits with the reference's two roundings, in as few steps as can be.

The general form always applies. The others are used only where they are proved, when the model
is compiled, to give the same result for every input that can occur.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.fixed_point_functions import shifted_half_away, shifted_half_up
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import F32, I8, I16, I32, U8, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics.fixed_point import INT32_MAX, Multiplier, doubling_high_multiply


def parameters(dtype: type, *rows: Array | float) -> list[View]:
    """Numbers for a formula, each one alone or one for each channel, in a single constant."""
    table = View.constant(np.array(np.broadcast_arrays(*map(np.squeeze, rows)), dtype))
    return [table.at(row) for row in range(len(rows))]


def bounded(x: Expression, bounds: tuple[float, float]) -> Expression:
    """A clamp. Bounds that are not a type's are data, so layers that differ in them share code."""
    ends = zip(bounds, zip(I8.limits, U8.limits, I16.limits, strict=True), strict=True)
    return clamp(x, *(end if end in usual else parameters(np.int32, end)[0] for end, usual in ends))


@Formula
def _as_int32(_: Isa, x: Value) -> Value:
    return x.to(I32)


@Formula
def _fixed_point(isa: Isa, x: Value, mantissa: Value, right: Value, left: Operand) -> Value:
    return isa.rounding_shift(isa.high_multiply(x.to(I32) << left, mantissa), right)


def scaled(x: Expression, multiplier: Multiplier, largest: int = INT32_MAX) -> Expression:
    """The general form: x times the multiplier. `largest` bounds the magnitude of x."""
    shifts = multiplier.right_shift, multiplier.left_shift
    mantissa, right, left = parameters(np.int32, multiplier.mantissa, *shifts)
    if multiplier.saturates(largest):
        x = clamp(_as_int32(x), *parameters(np.int32, *multiplier.input_limits))
    return _fixed_point(x, mantissa, right, left if multiplier.left_shift.any() else 0)


@Formula
def _fixed_point_wide(_: Isa, x: Value, mantissa: Value, right: Value, left: Value) -> Value:
    shifted = x << left
    low = shifted_half_up((shifted & INT32_MAX) * mantissa, 31)
    steps = shifted_half_away((shifted >> 31) * mantissa + low, right)
    return minimum(maximum(steps, -(2**30)), 2**30).to(I32)


def scaled_wide(x: Expression, multiplier: Multiplier) -> Expression:
    """What `Multiplier.apply_wide` computes."""
    limit, shifts = multiplier.wide_limit, (multiplier.right_shift, multiplier.left_shift)
    least, greatest, *factor = parameters(np.int64, -limit, limit, multiplier.mantissa, *shifts)
    return _fixed_point_wide(clamp(x, least, greatest), *factor)


class Requantizer(NamedTuple):
    """How sums become int8: the factor, then the zero point, then the clamp."""

    multiplier: Multiplier
    zero_point: int
    bounds: tuple[float, float]

    def of(self, sums: Expression) -> Expression:
        (zero_point,) = parameters(np.int32, self.zero_point)
        return bounded(add(scaled(sums, self.multiplier), zero_point), self.bounds)


@Formula
def _scaled_down(isa: Isa, x: Value, signed: bool, mantissa: Value, *shift: Value) -> Value:
    x = x.to(I32)
    high = isa.high_multiply(x, mantissa)
    return isa.shift_ties_up(high + (x >> 31) if signed else high, *shift)


@Formula
def add_zero_point(_: Isa, steps: Value, zero_point: Operand, fit_words: bool) -> Value:
    """Plus the zero point, which a narrowing adds later. It may know that the steps fit int16."""
    return steps + zero_point


def single_shift_requant(
    isa: Isa,
    rescaling: Requantizer,
    least: Array,
    greatest: Array,
    flip: int = UNSIGNED_OFFSET,
    sums: Expression = RESULT,
) -> Expression | None:
    """A form for sums from `least` to `greatest`, if none is shifted left or can overflow.

    A shift rounds ties away from zero if negative numbers lose one first and ties then go up.
    Where the clamp hides all negative results, they need not even lose it.
    """
    multiplier, zero_point, bounds = rescaling
    mantissa, signed = multiplier.mantissa, bool(bounds[0] < zero_point)
    shift = np.where(mantissa == 0, 1, -multiplier.exponent)
    if shift.min() < signed or least.min() < -(2**31) or greatest.max() >= 2**31:
        return None
    if (doubling_high_multiply(greatest, mantissa) + ((1 << shift) >> 1)).max() >= 2**31:
        return None
    reach = max(np.abs(multiplier.apply(end)).max() for end in (least, greatest))
    numbers = parameters(np.int32, mantissa, *isa.shift_operands(shift))
    # The least of the type is the usual one, and narrowing to unsigned bytes adds it for nothing.
    zero = zero_point if zero_point == -flip else parameters(np.int32, zero_point)[0]
    steps = _scaled_down(sums, signed, *numbers)
    return bounded(add_zero_point(steps, zero, bool(reach <= I16.limits[1])), bounds)


@Formula
def float_multiply_floor(
    isa: Isa,
    x: Value,
    flip: int,
    slope: Value,
    slope_error: Value,
    offset: Value,
    *negative: Value,
) -> Value:
    """floor(x * slope + offset), with a slope in two floats that together hold 31 bits."""
    if negative:
        zero, negative_offset = negative
        offset = select(x < zero.to(x.type), negative_offset, offset)
    whole = [value.resized(isa.lanes) for value in (x.to(F32), slope, slope_error, offset)]
    position, slope, slope_error, offset = whole
    fraction = position.muladd(slope_error, offset, harmless=True)
    return isa.floor_muladd(position, slope, fraction).to(I32).resized(x.lanes) - flip


#: Beyond this, the constants below would overflow 64 bits.
_MAX_LINE_SHIFT, _MAX_LINE_LEFT_SHIFT = 22, 8


def float_requant(
    rescaling: Requantizer,
    least: Array,
    greatest: Array,
    flip: int = UNSIGNED_OFFSET,
    moved_sums: Callable[[Array], Expression] = lambda _: RESULT,
) -> tuple[Array, Expression] | None:
    """A float form for sums from `least` to `greatest`, and what to add to them first.

    With mantissa M, right shift s and D = 2**(31 + s), the two roundings are floor((x*M + C) / D)
    for one constant C when x >= 0 and another when x < 0. That is a staircase of at most 255
    steps. A float line gives the same staircase if its error is less than the line's distance
    from the nearest corner of any step, which `_gaps` measures. `flip` is what makes the output
    unsigned.
    """
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in rescaling.multiplier)
    shift, left = np.maximum(-exponent, 0), np.maximum(exponent, 0)
    zero = rescaling.zero_point + flip
    low, high = (int(bound) + flip for bound in rescaling.bounds)
    if left.max() > _MAX_LINE_LEFT_SHIFT or (np.maximum(-least, greatest) << left).max() > 2**30:
        return None
    ends = [np.clip(rescaling.multiplier.apply(x) + zero, low, high) for x in (least, greatest)]
    flat = ends[0] == ends[1]
    if not (flat | (shift <= _MAX_LINE_SHIFT)).all():
        return None
    mantissa, shift = np.where(flat, 2**30, mantissa << left), np.where(flat, 1, shift)
    divisor = 1 << (31 + shift)
    # With no shift to the right there is one rounding, which treats both signs alike.
    rounds_twice = shift > 0
    constant = 2**30 + rounds_twice * (divisor // 2) + zero * divisor
    # Most of the constant moves into the sums, where it is free, and what is left is so small
    # that a float holds it almost exactly.
    moved = (constant + mantissa // 2) // mantissa
    # Every sum up to the last step that can be reached must be exact as a float.
    exact = np.minimum(greatest + moved, (high + 1) * divisor // mantissa) < 2**24
    if not (flat | exact).all() or (greatest + moved).max() >= 2**31:
        return None
    slope = (mantissa / divisor).astype(np.float32)
    slope_error = mantissa / divisor - slope
    offsets = []
    # A gentle line cannot be moved as far as the step below zero, but a steep one can.
    first = max(low + 1, zero + int(rounds_twice.all()))
    sides = [(constant, range(first, high + 1))]
    if low < zero:
        sides.append((constant - rounds_twice * 2**31, range(low + 1, min(zero, high) + 1)))
    for side_constant, steps in sides:
        above, below = _gaps(mantissa, divisor, side_constant, steps)
        offset = (side_constant - moved * mantissa + (below - above) / 2) / divisor
        # The offset and the product with `slope_error` are each rounded, and so is their sum.
        error = 3 * 2.0**-24 * (np.abs(offset) + 257 * np.abs(slope_error / slope))
        if not (flat | (error * divisor < (above + below) / 2)).all():
            return None
        offsets.append(np.where(flat, ends[0], offset))
    slopes = np.where(flat, 0, slope), np.where(flat, 0, slope_error)
    floats = parameters(np.float32, *slopes, *offsets)
    negative = [*parameters(np.int32, moved), floats.pop()] if low < zero else []
    # A constant channel is brought near zero, where a kernel may sum it in floats.
    added = np.where(flat, -least, moved)
    return added, bounded(
        float_multiply_floor(moved_sums(added), flip, *floats, *negative), rescaling.bounds
    )


def cheapest_requant(
    isa: Isa, rescaling: Requantizer, sums: Expression, limits: Array, flip: int
) -> Expression | None:
    """The cheapest form for sums that have no bias to take an offset, within one pair of limits."""

    def moved(offset: Array) -> Expression:
        return add(sums, *parameters(np.int32, offset))

    least, greatest = np.reshape(limits, (2, 1))
    if isa.has_fma_round_down and (
        proved := float_requant(rescaling, least, greatest, flip, moved)
    ):
        return proved[1]
    return single_shift_requant(isa, rescaling, least, greatest, flip, sums)


def _gaps(mantissa: Array, divisor: Array, constant: Array, steps: range) -> tuple[Array, Array]:
    """How near x*M + C comes to a step's multiple of D, from above and from below."""
    levels = np.arange(steps.start, max(steps.stop, steps.start + 1))[:, np.newaxis]
    above = (constant % mantissa - levels * (divisor % mantissa)) % mantissa
    return above.min(axis=0), mantissa - above.max(axis=0)
