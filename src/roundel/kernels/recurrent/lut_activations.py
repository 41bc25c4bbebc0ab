"""Computes tflite-micro's int16 logistic and tanh, in Q0.15, by interpolating a 256-entry table.

The table takes 1 KiB, where an entry for each input would crowd the weights out of the cache.
"""

from functools import cache
from math import inf

import numpy as np

from roundel.kernels.arithmetic.formulas import multiply
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.expression import Expression, Formula, Table
from roundel.lang import Value, maximum
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.numerics.int16_luts import logistic_table, table_position

#: The greatest scale of an input whose position in the table fits 32 bits.
MAX_SCALE = 4.0


@cache
def _table(last: int) -> Table:
    """Returns the knots above one half, each with the rise to the next in its high halfword."""
    knots = logistic_table()
    entries = np.append(knots[:-1] + (np.diff(knots) << 16), last) - 2**15
    return Table.of(entries.astype(np.int32))


@Formula
def _interpolated(
    isa: Isa, position: Value, table: Table, bits: int, shift: int, at_zero: int
) -> Value:
    """Interpolates the logistic less one half, in Q0.(16 + bits), and rounds `shift` bits away.

    Knots are 2**bits apart. That function is odd, so only magnitudes are looked up. `at_zero` is
    then added.
    """
    sign = position >> 31
    size = maximum(position, -position) if position.lanes > 1 else (position ^ sign) - sign
    # A clamp on both sides is one instruction on a scalar Arm core.
    knot = isa.clamp(size >> bits, 0 if "dsp" in isa.features and size.lanes == 1 else -inf, 255)
    entry = isa.look_up(table.pointer(position.builder), knot)
    exact = ((entry & 0xFFFF) << bits) + (size & ((1 << bits) - 1)) * (entry >> 16)
    return ((exact ^ sign) + ((2 * at_zero + 1) << (shift - 1))) >> shift


@Formula
def _position(_: Isa, x: Value, factor: Operand, half: Operand, shift: Operand) -> Value:
    return (x * factor + half) >> shift


def _table_position(x: Expression, scale: float, bits: int) -> Expression:
    factor, shift = table_position(scale, bits)
    if factor % (1 << shift) == 0:
        return multiply(x, factor >> shift)
    return _position(x, *parameters(np.int32, factor, (1 << shift) >> 1, shift))


def logistic(x: Expression, scale: float = 2.0**-12) -> Expression:
    return _interpolated(_table_position(x, scale, 9), _table(2**16 - 2), 9, 10, 2**14)


def tanh(x: Expression, scale: float) -> Expression:
    return _interpolated(_table_position(x, scale, 8), _table(2**16 - 1), 8, 8, 0)
