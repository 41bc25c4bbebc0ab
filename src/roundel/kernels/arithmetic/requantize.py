"""Requantizes int32 accumulators to 8 bits, bit-exactly with the reference's two roundings.

`Requantizer` is gemmlowp's general form, a rounding high multiply and a rounding shift, and always
applies. Two cheaper forms are used only where the compiler proves that they give the same result
for every accumulator that the layer can reach. `float_requant` takes four instructions in place of
a dozen. `single_shift_requant` takes a high multiply and one shift, and adds the zero point while
narrowing. `single_fma` has forms that are cheaper still, and that most layers allow.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.fixed_point_functions import shifted_half_away, shifted_half_up
from roundel.kernels.arithmetic.formulas import add, as_int32, clamp
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.view import UNSIGNED_OFFSET, View
from roundel.lang import F32, I8, I16, I32, U8, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics.fixed_point import INT32_MAX, Multiplier, doubling_high_multiply


def parameters(dtype: type, *rows: Array | float) -> list[View]:
    """Stores a formula's parameters, each a scalar or per channel, as rows of one constant."""
    table = View.constant(np.array(np.broadcast_arrays(*map(np.squeeze, rows)), dtype))
    return [table.at(row) for row in range(len(rows))]


def bound_operands(bounds: tuple[float, float]) -> list[Expression]:
    """Bounds other than a type's limits become data, so that layers can share code."""
    ends = zip(bounds, zip(I8.limits, U8.limits, I16.limits, strict=True), strict=True)
    return [end if end in usual else parameters(np.int32, end)[0] for end, usual in ends]


def bounded(x: Expression, bounds: tuple[float, float]) -> Expression:
    return clamp(x, *bound_operands(bounds))


@Formula
def _fixed_point(isa: Isa, x: Value, mantissa: Value, right: Value, left: Operand) -> Value:
    return isa.rounding_shift(isa.high_multiply(x.to(I32) << left, mantissa), right)


def scaled(x: Expression, multiplier: Multiplier, largest: int = INT32_MAX) -> Expression:
    """Multiplies x by a fixed-point multiplier, in the general form. `largest` bounds |x|."""
    shifts = multiplier.right_shift, multiplier.left_shift
    mantissa, right, left = parameters(np.int32, multiplier.mantissa, *shifts)
    if multiplier.saturates(largest):
        x = clamp(as_int32(x), *parameters(np.int32, *multiplier.input_limits))
    return _fixed_point(x, mantissa, right, left if multiplier.left_shift.any() else 0)


@Formula
def _fixed_point_wide(_: Isa, x: Value, mantissa: Value, right: Value, left: Value) -> Value:
    shifted = x << left
    low = shifted_half_up((shifted & INT32_MAX) * mantissa, 31)
    quantized = shifted_half_away((shifted >> 31) * mantissa + low, right)
    return minimum(maximum(quantized, -(2**30)), 2**30).to(I32)


def scaled_wide(x: Expression, multiplier: Multiplier) -> Expression:
    """Multiplies an int64 by a fixed-point multiplier, as `Multiplier.apply_wide` does."""
    limit, shifts = multiplier.wide_limit, (multiplier.right_shift, multiplier.left_shift)
    return scaled_wide_by(x, *parameters(np.int64, -limit, limit, multiplier.mantissa, *shifts))


def scaled_wide_by(x: Expression, least: View, greatest: View, *factor: View) -> Expression:
    """Clamps an int64, and multiplies it by `factor`: a mantissa, a right and a left shift."""
    return _fixed_point_wide(clamp(x, least, greatest), *factor)


class Requantizer(NamedTuple):
    """Requantization's parameters, in the order applied: multiplier, zero point and clamp."""

    multiplier: Multiplier
    zero_point: int
    bounds: tuple[float, float]

    def of(self, accumulators: Expression) -> Expression:
        (zero_point,) = parameters(np.int32, self.zero_point)
        return bounded(add(scaled(accumulators, self.multiplier), zero_point), self.bounds)


@Formula
def _scaled_down(isa: Isa, x: Value, signed: bool, mantissa: Value, *shift: Value) -> Value:
    x = x.to(I32)
    high = isa.high_multiply(x, mantissa)
    return isa.shift_ties_up(high + (x >> 31) if signed else high, *shift)


@Formula
def add_zero_point(_: Isa, quantized: Value, zero_point: Operand, fits_int16: bool) -> Value:
    """Adds the zero point, in a form that `Narrowing` takes over. `fits_int16` promises int16."""
    return quantized + zero_point


def with_zero_point(
    quantized: Expression, zero_point: int, to_unsigned: int, *, fits_int16: bool
) -> Expression:
    # The type's minimum is the usual zero point, and packing to unsigned bytes adds it for free.
    zero = zero_point if zero_point == -to_unsigned else parameters(np.int32, zero_point)[0]
    return add_zero_point(quantized, zero, fits_int16)


def single_shift_requant(
    isa: Isa,
    requantizer: Requantizer,
    least: Array,
    greatest: Array,
    to_unsigned: int = UNSIGNED_OFFSET,
    accumulators: Expression = RESULT,
) -> Expression | None:
    """Requantizes by a high multiply and one shift, or returns None if that could overflow.

    The accumulators lie from `least` to `greatest`, and no channel may need a left shift. The shift
    rounds ties up, so negative numbers first lose one to round away from zero. Where the clamp
    hides all negative results, even that is skipped.
    """
    multiplier, zero_point, bounds = requantizer
    mantissa, signed = multiplier.mantissa, bool(bounds[0] < zero_point)
    shift = np.where(mantissa == 0, 1, -multiplier.exponent)
    least_shift = 1 if signed else 0
    if shift.min() < least_shift or least.min() < -(2**31) or greatest.max() >= 2**31:
        return None
    if (doubling_high_multiply(greatest, mantissa) + ((1 << shift) >> 1)).max() >= 2**31:
        return None
    bound = max(np.abs(multiplier.apply(end)).max() for end in (least, greatest))
    numbers = parameters(np.int32, mantissa, *isa.shift_operands(shift))
    quantized = _scaled_down(accumulators, signed, *numbers)
    fits = bool(bound <= I16.limits[1])
    return bounded(with_zero_point(quantized, zero_point, to_unsigned, fits_int16=fits), bounds)


@Formula
def float_multiply_floor(
    isa: Isa,
    x: Value,
    to_unsigned: int,
    slope: Value,
    slope_error: Value,
    offset: Value,
    *negative: Value,
) -> Value:
    """Returns floor(x * slope + offset), with a slope in two floats that together hold 31 bits."""
    if negative:
        zero, negative_offset = negative
        offset = select(x < zero.to(x.type), negative_offset, offset)
    whole = [value.resized(isa.lanes) for value in (x.to(F32), slope, slope_error, offset)]
    position, slope, slope_error, offset = whole
    fraction = position.muladd(slope_error, offset, may_fuse=True)
    return isa.floor_muladd(position, slope, fraction).to(I32).resized(x.lanes) - to_unsigned


#: Beyond this, the constants below would overflow 64 bits.
MAX_FLOAT_SHIFT, MAX_FLOAT_LEFT_SHIFT = 22, 8


class Staircase(NamedTuple):
    """Each channel's requantization as floor((x*M + C) / D), clamped, in unsigned levels.

    M is the mantissa, and D is 2**(31 + s) for a right shift s. The two roundings make one
    constant C for x >= 0 and another for x < 0.
    """

    mantissa: Array
    divisor: Array
    constant: Array
    negative_constant: Array
    #: Whether the channel has one level over its whole range, and the level at the range's start.
    is_constant: Array
    first_level: Array
    #: The levels of the clamp and of the zero point, which have `to_unsigned` added.
    low: int
    zero: int
    high: int
    to_unsigned: int

    @classmethod
    def of(
        cls, requantizer: Requantizer, least: Array, greatest: Array, to_unsigned: int
    ) -> "Staircase | None":
        """Returns the form for accumulators from `least` to `greatest`, if it fits 64 bits."""
        multiplier = requantizer.multiplier
        mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
        shift, left = np.maximum(-exponent, 0), np.maximum(exponent, 0)
        zero = requantizer.zero_point + to_unsigned
        low, high = (int(bound) + to_unsigned for bound in requantizer.bounds)
        reach = np.maximum(-least, greatest)
        if left.max() > MAX_FLOAT_LEFT_SHIFT or (reach << left).max() > 2**30:
            return None
        first, last = (np.clip(multiplier.apply(x) + zero, low, high) for x in (least, greatest))
        is_constant = first == last
        if not (is_constant | (shift <= MAX_FLOAT_SHIFT)).all():
            return None
        mantissa = np.where(is_constant, 2**30, mantissa << left)
        shift = np.where(is_constant, 1, shift)
        divisor = 1 << (31 + shift)
        # With no shift to the right there is one rounding, which treats both signs alike.
        rounds_twice = shift > 0
        constant = 2**30 + np.where(rounds_twice, divisor // 2, 0) + zero * divisor
        negative = np.where(rounds_twice, constant - 2**31, constant)
        return cls(
            mantissa, divisor, constant, negative, is_constant, first, low, zero, high, to_unsigned
        )


def float_requant(
    requantizer: Requantizer,
    least: Array,
    greatest: Array,
    to_unsigned: int = UNSIGNED_OFFSET,
    shift_accumulators: Callable[[Array], Expression] = lambda _: RESULT,
) -> tuple[Array, Expression] | None:
    """Requantizes by a float multiply-add and a floor, or returns None unless that is exact.

    The result is an offset to add to the accumulators, usually through the bias, and the
    expression. The accumulators lie from `least` to `greatest`, and adding `to_unsigned` makes the
    output unsigned.

    A float line gives the same `Staircase` if its error is less than the line's distance from the
    nearest corner of any step, which `step_gaps` measures.
    """
    stairs = Staircase.of(requantizer, least, greatest, to_unsigned)
    if stairs is None:
        return None
    mantissa, divisor, constant, negative_constant, is_constant, first_level, *_ = stairs
    low, zero, high = stairs.low, stairs.zero, stairs.high
    # Most of the constant moves into the sums, where it is free, and what is left is so small
    # that a float holds it almost exactly.
    input_offset = (constant + mantissa // 2) // mantissa
    # Every sum up to the last step that can be reached must be exact as a float.
    exact = np.minimum(greatest + input_offset, (high + 1) * divisor // mantissa) < 2**24
    if not (is_constant | exact).all() or (greatest + input_offset).max() >= 2**31:
        return None
    slope = (mantissa / divisor).astype(np.float32)
    slope_error = mantissa / divisor - slope
    offsets = []
    # A gentle line cannot be moved as far as the step below zero, but a steep one can.
    first = max(low + 1, zero + int((negative_constant < constant).all()))
    sides = [(constant, range(first, high + 1))]
    if low < zero:
        sides.append((negative_constant, range(low + 1, min(zero, high) + 1)))
    for side_constant, levels in sides:
        above, below = step_gaps(mantissa, divisor, side_constant, levels)
        offset = (side_constant - input_offset * mantissa + (below - above) / 2) / divisor
        # The offset and the product with `slope_error` are each rounded, and so is their sum.
        error = 3 * 2.0**-24 * (np.abs(offset) + 257 * np.abs(slope_error / slope))
        if not (is_constant | (error * divisor < (above + below) / 2)).all():
            return None
        offsets.append(np.where(is_constant, first_level, offset))
    slopes = np.where(is_constant, 0, slope), np.where(is_constant, 0, slope_error)
    floats = parameters(np.float32, *slopes, *offsets)
    negative = [*parameters(np.int32, input_offset), floats.pop()] if low < zero else []
    # A constant channel is brought near zero, where a kernel may sum it in floats.
    added = np.where(is_constant, -least, input_offset)
    return added, bounded(
        float_multiply_floor(shift_accumulators(added), to_unsigned, *floats, *negative),
        requantizer.bounds,
    )


def step_gaps(
    mantissa: Array, divisor: Array, constant: Array, reached: range
) -> tuple[Array, Array]:
    """Returns how near x*M + C comes to a level's multiple of D, from above and from below."""
    levels = np.arange(reached.start, max(reached.stop, reached.start + 1))[:, np.newaxis]
    above = (constant % mantissa - levels * (divisor % mantissa)) % mantissa
    return above.min(axis=0), mantissa - above.max(axis=0)
