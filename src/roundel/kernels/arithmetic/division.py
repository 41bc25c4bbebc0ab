"""Implements division, remainder and power, and the check that rejects invalid integer operands."""

from dataclasses import dataclass
from math import inf, nan

from roundel.kernels.arithmetic.fixed_point_functions import bit_length, narrow_reciprocal_of_double
from roundel.kernels.arithmetic.formulas import add_rounding_half
from roundel.kernels.expression import Formula, Table
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import F32, F64, I32, I64, Index, Value, maximum, minimum, select
from roundel.lang.libm import exponential
from roundel.lang.libm.float_bits import is_odd, times_sign_of
from roundel.lang.shuffles import any_positive
from roundel.lang.targets import Isa
from roundel.ops.math.division import SATURATING_BITS, Pow


@dataclass(frozen=True)
class RejectRange(Kernel):
    """Fails with the first element from `least` to `greatest`, such as a divisor of zero."""

    #: [element]
    x: View
    least: int
    greatest: int

    def emit(self, builder: KernelBuilder) -> None:
        length = builder.size(self.x.shape[0])
        if not builder.target.has_fast_vectors or self.x.strides != (1,):
            self._check(builder, 0, length)
            return
        lanes = builder.isa.lanes
        found = builder.variable(builder.constant(I32.of(lanes), 0))
        whole = length - length % lanes
        least, greatest = self.x.element.limits
        with builder.loop(0, whole, lanes) as first:
            x = builder.pointer(self.x, [first]).load(lanes)
            is_rejected = (x >= max(self.least, least)) & (x <= min(self.greatest, greatest))
            found.value |= is_rejected.to(I32)
        self._check(builder, select(any_positive(found.value), 0, builder.index(whole)), length)

    def _check(self, builder: KernelBuilder, start: Index, stop: Index) -> None:
        with builder.loop(start, stop) as position:
            value = builder.pointer(self.x, [position]).load().to(I64)
            with builder.when(maximum(minimum(value, self.greatest), self.least).equals(value)):
                builder.fail(value)


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Divides toward zero, avoiding the traps on 0 (in unused lanes) and on INT_MIN / -1."""
    negates = b.equals(-1)
    divisor = select(b.equals(0) | negates, 1, b)
    if a.type.scalar == I32 and a.lanes > 4:
        # Vectors lack integer division, and a float64 quotient of int32 truncates exactly.
        quotient = (a.to(F64) / divisor.to(F64)).to(I32)
    else:
        quotient = a // divisor
    return select(negates, -a, quotient), a - quotient * divisor


def _float_remainder(a: Value, b: Value) -> Value:
    """Computes C's fmod exactly, by long division of the mantissas, many bits at a time."""

    def split(x: Value) -> tuple[Value, Value]:
        bits = x.math("fabs").bitcast(I32)
        exponent = maximum(bits >> 23, 1)
        return bits - ((exponent - 1) << 23), exponent

    (rest, a_exponent), (divisor, exponent) = split(a), split(b)
    divisor = maximum(divisor, 1)

    def reduced(rest: Value, bits: Value) -> Value:
        # The float quotient is right or one too great, and the difference is exact if it wraps.
        power = ((bits + 127) << 23).bitcast(F32)
        rest = (rest << bits) - (rest.to(F32) * power / divisor.to(F32)).to(I32) * divisor
        return select(rest < 0, rest + divisor, rest)

    builder = a.builder
    running = builder.variable(reduced(rest, builder.constant(rest.type, 0)))
    bits_left = builder.variable(maximum(a_exponent - exponent, 0))
    with builder.while_(lambda: any_positive(bits_left.value)):
        bits = minimum(bits_left.value, 23)
        running.value = reduced(running.value, bits)
        bits_left.value -= bits
    size = running.value.to(F32) * 2.0**-23 * (exponent << 23).bitcast(F32)
    remainder = select(a.math("fabs") < b.math("fabs"), a, times_sign_of(size, a))
    return select((a.math("fabs") < inf) & (b.math("fabs") > 0.0), remainder, nan)


def _is_overshoot(remainder: Value, b: Value) -> Value:
    """Checks whether the truncated quotient is above the floored one."""
    return remainder.not_equal(0) & ((remainder < 0) ^ (b < 0))


@Formula
def truncating_divide(_: Isa, a: Value, b: Value) -> Value:
    return a / b if a.type.is_float else _divmod(a, b)[0]


@Formula
def floor_remainder(_: Isa, a: Value, b: Value) -> Value:
    remainder = _float_remainder(a, b) if a.type.is_float else _divmod(a, b)[1]
    return select(_is_overshoot(remainder, b), remainder + b, remainder)


@Formula
def floor_divide(isa: Isa, a: Value, b: Value) -> Value:
    if not a.type.is_float:
        quotient, remainder = _divmod(a, b)
        return select(_is_overshoot(remainder, b), quotient - 1, quotient)
    quotient = a / b
    whole = quotient.math("floor")
    # A quotient just below a whole number may have been rounded up to it.
    nearly_all = floor_remainder.compute(isa, a, b).math("fabs") * 2.0 > b.math("fabs")
    return select(whole.equals(quotient) & nearly_all, whole - 1.0, whole)


@Formula
def quantized_divide(isa: Isa, a: Value, b: Value, mantissa: Value, exponent: Value) -> Value:
    """Divides as `Div.quantized` does. Operands and result are relative to their zero points."""
    dividend, divisor = select(b < 0, -a, a), maximum(maximum(b, -b), 1)
    length = bit_length(divisor)
    reciprocal = narrow_reciprocal_of_double(isa, divisor << (31 - length))
    headroom = 31 - bit_length(dividend ^ (dividend >> 31))
    quotient = isa.high_multiply(dividend << headroom, reciprocal)
    shift = maximum(length - 1 + headroom - exponent, 1)
    quantized = isa.rounding_shift(isa.high_multiply(quotient, mantissa), minimum(shift, 31))
    unbounded = minimum(maximum(a, -1), 1) << SATURATING_BITS
    return select(b.equals(0), unbounded, select(shift > 31, 0, quantized))


def _integer_power(a: Value, b: Value) -> Value:
    builder = a.builder
    product, square, bits = map(builder.variable, (builder.constant(a.type, 1), a, b))
    with builder.while_(lambda: any_positive(bits.value)):
        product.value *= select((bits.value & 1).not_equal(0), square.value, 1)
        square.value *= square.value
        bits.value >>= 1
    return product.value


@Formula
def power(_: Isa, a: Value, b: Value) -> Value:
    return exponential.power(a, b) if a.type.is_float else _integer_power(a, b)


@Formula
def whole_power(_: Isa, a: Value, exponent: int) -> Value:
    return exponential.whole_power(a, exponent)


@Formula
def with_whole_powers(_: Isa, power: Value, a: Value, b: Value) -> Value:
    """Replaces the power wherever `b` is an exponent that would be multiplied out if constant."""
    for exponent in range(1, Pow.MOST_MULTIPLICATIONS + 1):
        power = select(b.equals(float(exponent)), exponential.whole_power(a, exponent), power)
    return power


@Formula
def quantized_power(
    isa: Isa, a: Value, zero_point: Value, b: Value, log_of_step: Value, *tables: Table
) -> Value:
    """Raises a quantized base to a real exponent by log and exp tables, as `Pow.quantized` does."""
    logarithms, coarse, fine = (table.pointer(a.builder) for table in tables)
    logarithm = isa.look_up(logarithms, a & (tables[0].length - 1)) * b - log_of_step
    logarithm = select(logarithm > Pow.LEAST_LOG, logarithm, Pow.LEAST_LOG)
    above_least = minimum(logarithm, float(SATURATING_BITS)) - Pow.LEAST_LOG
    fixed = (above_least * 2.0**Pow.FRACTION_BITS).to(I32)
    size = isa.look_up(coarse, fixed >> Pow.FINE_BITS)
    quantized = add_rounding_half(size * isa.look_up(fine, fixed & (tables[2].length - 1))).to(I32)
    return select((a < zero_point) & is_odd(b.math("rint")), -quantized, quantized)
