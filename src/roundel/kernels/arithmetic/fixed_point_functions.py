"""Implements the fixed-point reciprocal, logarithm and inverse square root.

Most run only once for each row, so they work in int64 and need not guard against overflow.
"""

from roundel.kernels.expression import Formula
from roundel.kernels.kernel import KernelBuilder
from roundel.lang import F32, I32, I64, Pointer, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics import fixed_point_functions as constants
from roundel.ops.numerics.fixed_point import INT32_MAX, to_fixed


def q31_multiply(a: Value, b: Operand) -> Value:
    """Returns a * b / 2**31, with ties rounded up."""
    return (a * b + 2**30) >> 31


def shifted_half_up(x: Value, bits: Operand) -> Value:
    """Returns x / 2**bits, with ties rounded up."""
    return (x + ((x.builder.constant(x.type, 1) << bits) >> 1)) >> bits


def shifted_half_away(x: Value, bits: Operand) -> Value:
    """Returns x / 2**bits, with ties rounded away from zero."""
    return select(x < 0, -shifted_half_up(-x, bits), shifted_half_up(x, bits))


def _saturated(x: Value) -> Value:
    return minimum(maximum(x, -INT32_MAX - 1), INT32_MAX)


def _shifted_down(x: Value, bits: Value) -> Value:
    """Shifts right, or left if `bits` is negative."""
    return (x >> maximum(bits, 0)) << maximum(-bits, 0)


def may_use_floats(x: Value) -> bool:
    """Checks whether floats may replace missing vector instructions. A device may have no FPU."""
    return x.lanes > 1 and not (
        isinstance(x.builder, KernelBuilder) and x.builder.options.minimize_ram
    )


def bit_length(x: Value) -> Value:
    """Returns the bit length of non-negative 32-bit or 64-bit integers."""
    if may_use_floats(x) and x.type.scalar == I32:
        # A float's exponent. With the second bit cleared, rounding cannot carry into it.
        return maximum(((x & ~(x >> 1)).to(F32).bitcast(I32) >> 23) - 126, 0)
    bits = x.builder.constant(x.type, 0)
    for step in (step for step in (32, 16, 8, 4, 2, 1) if step < x.type.bits):
        reaches = x >= 1 << step
        x, bits = select(reaches, x >> step, x), select(reaches, bits + step, bits)
    return bits + x


def normalized(x: Value) -> tuple[Value, Value]:
    """Returns a positive number shifted to have 31 bits, and its original bit length."""
    bits = bit_length(x)
    return _shifted_down(x, bits - 31), bits


def reciprocal_of_double(half: Value) -> Value:
    """1 / (2 * half) for `half` from 1/2 to 1, both in Q0.31, by Newton's method in Q2.29."""
    estimate = q31_multiply(half, to_fixed(-32 / 17, 29)) + to_fixed(48 / 17, 29)
    for _ in range(3):
        estimate += q31_multiply((1 << 29) - q31_multiply(estimate, half), estimate) << 2
    return minimum(estimate << 1, INT32_MAX)


def narrow_reciprocal_of_double(isa: Isa, half: Value) -> Value:
    """Computes `reciprocal_of_double` in int32, so that it vectorizes."""
    slope = half.builder.constant(half.type, to_fixed(-32 / 17, 29))
    estimate = isa.high_multiply(slope, half) + to_fixed(48 / 17, 29)
    for _ in range(3):
        error = 2**29 - isa.high_multiply(half, estimate)
        estimate += isa.high_multiply(error, estimate) << 2
    return select(estimate >= 2**30, INT32_MAX, estimate << 1)


def log_of_sum(total: Value) -> Value:
    """Returns the logarithm in Q.26 of a number in Q.19 that is at least one."""
    leading, bits = normalized(total)
    excess = maximum(bits - 31, 0)
    x = total >> excess
    fewer = bit_length(q31_multiply(x, constants.ROOT_HALF))
    odd = q31_multiply(leading, constants.ROOT_HALF) << 1
    r = _saturated(minimum(odd, x << (31 - fewer)))
    quarters = maximum((bits - 20) * 4 + 1, (fewer + excess - 19) * 4 - 1)
    middle, q = (r + (constants.FOURTH_ROOT_HALF + 1)) >> 1, (r - constants.FOURTH_ROOT_HALF) * 2
    square = q31_multiply(q, q)
    numerator = q31_multiply(q, r) + q31_multiply(q31_multiply(q, square), constants.CUBIC)
    denominator = q31_multiply(
        middle, q + constants.CONSTANT + q31_multiply(square, constants.QUADRATIC)
    )
    denominator += q31_multiply(q, constants.LINEAR)
    fraction = q31_multiply(
        shifted_half_away(numerator, 6), reciprocal_of_double((denominator + 2**31) >> 1)
    )
    return (q31_multiply(quarters << 23, constants.LOG_TWO) + fraction) * 2


def _inverse_root(x: Value) -> Value:
    """Returns the Q0.31 mantissa of 1 / sqrt(max(x, 1)), by Newton's method in Q3.28."""
    pairs = (bit_length(x) - 28) >> 1
    half = shifted_half_up(_shifted_down(x, pairs * 2) >> 1, 1)
    estimate = x.builder.constant(x.type, 1 << 28)
    for _ in range(5):
        cube = _saturated(q31_multiply(q31_multiply(estimate, estimate), estimate) << 6)
        estimate = _saturated((q31_multiply(estimate, 3 << 27) - q31_multiply(half, cube)) << 3)
    mantissa = q31_multiply(estimate, constants.ROOT_HALF) << maximum(-11 - pairs, 0)
    return select(x > 1, mantissa, INT32_MAX)


@Formula
def rsqrt_mantissa(_: Isa, x: Value) -> Value:
    return _inverse_root(x).to(I32)


@Formula
def rsqrt_shift(_: Isa, x: Value) -> Value:
    """Returns the right shift that goes with `rsqrt_mantissa`."""
    return maximum(((bit_length(x) - 28) >> 1) + 11, 0).to(I32)


def interpolate(table: Pointer, position: Value) -> Value:
    """Interpolates in a table of 513 entries, at a position that is clamped to uint16."""
    position = minimum(maximum(position, 0), 2**16 - 1)
    entry = table + (position >> 7)
    low, high = entry.load().to(I64), (entry + 1).load().to(I64)
    return low + (((high - low) * (position & 127) + 64) >> 7)
