"""Computes tflite-micro's int16 logistic and tanh, in Q0.15, by interpolating a 256-entry table.

The table takes 1 KiB, where an entry for each input would crowd the weights out of the cache.
"""

import numpy as np

from roundel.kernels.arithmetic.formulas import multiply
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.expression import Expression, Formula
from roundel.lang import I32, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics.int16_luts import logistic_table, table_position

#: The greatest scale of an input whose position in the table fits 32 bits.
MAX_SCALE = 4.0


def _interpolate_logistic(isa: Isa, position: Value, bits: int, beyond: int) -> Value:
    """Returns the logistic in Q0.(16 + bits). Knots are 2**bits apart, and `beyond` is the last."""
    knots = logistic_table()
    # One look-up gives a knot and the rise to the next.
    entries = [*(knots[:-1] + (np.diff(knots) << 16)).tolist(), beyond]
    size = maximum(position, -position)
    entry = isa.look_up(position.builder.table(I32, entries), minimum(size >> bits, 255))
    return ((entry & 0xFFFF) << bits) + (size & (1 << bits) - 1) * (entry >> 16)


@Formula
def _position(_: Isa, x: Value, factor: Operand, half: Operand, shift: Operand) -> Value:
    return (x * factor + half) >> shift


def _table_position(x: Expression, scale: float, bits: int) -> Expression:
    factor, shift = table_position(scale, bits)
    if factor % (1 << shift) == 0:
        return multiply(x, factor >> shift)
    return _position(x, *parameters(np.int32, factor, 1 << shift >> 1, shift))


@Formula
def _logistic(isa: Isa, position: Value) -> Value:
    upper = _interpolate_logistic(isa, position, 9, 2**16 - 2)
    return (select(position < 0, 2**25 - 1 - upper, upper) + 2**9) >> 10


@Formula
def _tanh(isa: Isa, position: Value) -> Value:
    upper = _interpolate_logistic(isa, position, 8, 2**16 - 1)
    return (select(position < 0, 2**23 - 1 - upper, upper - 2**23) + 2**7) >> 8


def logistic(x: Expression, scale: float = 2.0**-12) -> Expression:
    return _logistic(_table_position(x, scale, 9))


def tanh(x: Expression, scale: float) -> Expression:
    return _tanh(_table_position(x, scale, 8))
