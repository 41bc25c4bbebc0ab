"""Requantizes to 8 bits on a scalar core, by one multiplication, one addition and one shift.

The reference rounds twice: h = (x * M + 2**30) >> 31, and then h / 2**s with ties away from zero.
With g = (x * M) >> 30, which rounds down, h is (g + 1) >> 1. Shifts that round down compose, so
both halves and the zero point z merge into one addend, and the result is exactly

    (g + 1 + 2**s + z * 2**(s + 1) - 2 * [x < 0]) >> (s + 1).

The last term sends negative ties away from zero, and is left out if the clamp hides those.
After a ReLU, a core with no saturating instruction branches past all this for a negative x.
"""

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.requantize import Requantizer, bound_operands, bounded
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.view import View
from roundel.lang import I32, Value
from roundel.lang.targets import Isa
from roundel.lang.targets.dsp import Dsp
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.values import Operand

#: The limit of `Microcontroller.fractional_multiply`.
_MAX_ACCUMULATOR = 2**28
#: Shifted further, a zero point would not fit in the addend.
_MAX_SHIFT = 21


@Formula
def _scaled(isa: Isa, x: Value, signed: bool, mantissa: Value, addend: Value, bits: Value) -> Value:
    assert isinstance(isa, Microcontroller)
    x = x.to(I32)
    total = isa.fractional_multiply(x, mantissa) + addend
    return (total + ((x >> 31) << 1) if signed else total) >> bits


@Formula
def _rectified(isa: Isa, x: Value, low: Operand, high: Operand, *numbers: Value) -> Value:
    """Clamps too, given that `low` is the zero point."""
    builder, x = x.builder, x.to(I32)
    result = builder.variable(x)
    with builder.when(x > 0):
        scaled = _scaled.compute(isa, x, False, *numbers)
        result.value = isa.extreme(scaled, high, greater=False)
    with builder.otherwise():
        result.value = low if isinstance(low, Value) else builder.constant(I32, low)
        # Without this, the compiler would load the constant on both paths.
        builder.schedule_barrier(result.value)
    return result.value


def scalar_requant(
    isa: Isa, requantizer: Requantizer, least: Array, greatest: Array
) -> Expression | None:
    """Returns the expression for accumulators from `least` to `greatest`, unless it overflows."""
    multiplier, zero_point, (low, high) = requantizer
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
    bound = np.maximum(-least, greatest)
    if bound.max() >= 2**31 or exponent.max() > 0:
        return None
    lowest, highest = (
        np.clip(multiplier.apply(x) + zero_point, low, high).astype(np.int64)
        for x in (least, greatest)
    )
    # A dead channel often has a vast bias or shift, and is then made a constant.
    live = (exponent < 0) & (-exponent <= _MAX_SHIFT) & (bound < _MAX_ACCUMULATOR)
    if (lowest != highest)[~live].any():
        return None
    shift = np.where(live, -exponent, 2).astype(np.int64)
    addend = 1 + (1 << shift) + (np.where(live, zero_point, lowest) << (shift + 1))
    rows = np.stack([np.where(live, mantissa, 0), addend, shift + 1], axis=1).astype(np.int32)
    # A channel's numbers are adjacent, so one pointer with small offsets reaches them.
    table = View.constant(rows[0] if (rows == rows[0]).all() else rows)
    numbers = (table.at(number, table.rank - 1) for number in range(3))
    if low == zero_point and not isinstance(isa, Dsp):
        return _rectified(RESULT, *bound_operands(requantizer.bounds), *numbers)
    return bounded(_scaled(RESULT, bool(low < zero_point), *numbers), requantizer.bounds)
