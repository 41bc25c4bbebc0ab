"""Computes tflite-micro's int16 logistic and tanh, in Q0.15, by interpolating a 256-entry table.

The table takes 1 KiB, where an entry for each input would crowd the weights out of the cache.
"""

import numpy as np

from roundel.kernels.expression import Formula
from roundel.lang import I32, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.ops.numerics.int16_luts import logistic_table


def _interpolate_logistic(isa: Isa, position: Value, bits: int, beyond: int) -> Value:
    """Returns the logistic in Q0.(16 + bits). Knots are 2**bits apart, and `beyond` is the last."""
    knots = logistic_table()
    # One look-up gives a knot and the rise to the next.
    entries = [*(knots[:-1] + (np.diff(knots) << 16)).tolist(), beyond]
    size = maximum(position, -position)
    entry = isa.look_up(position.builder.table(I32, entries), minimum(size >> bits, 255))
    return ((entry & 0xFFFF) << bits) + (size & (1 << bits) - 1) * (entry >> 16)


@Formula
def logistic(isa: Isa, x: Value) -> Value:
    """Returns the logistic of an x in Q3.12."""
    upper = _interpolate_logistic(isa, x * 3, 9, 2**16 - 2)
    return (select(x < 0, 2**25 - 1 - upper, upper) + 2**9) >> 10


@Formula
def tanh(isa: Isa, x: Value, fraction_bits: int) -> Value:
    left, right = max(12 - fraction_bits, 0), max(fraction_bits - 12, 0)
    position = (x * (3 << left) + (1 << right >> 1)) >> right
    upper = _interpolate_logistic(isa, position, 8, 2**16 - 1)
    return (select(position < 0, 2**23 - 1 - upper, upper - 2**23) + 2**7) >> 8
