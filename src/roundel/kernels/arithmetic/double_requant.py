"""Requantizes in float64, for instruction sets that cannot shift each lane by its own count.

With mantissa M, right shift s and D = 2**(31 + s), the reference's two roundings of an accumulator
x >= 0 come to floor((x*M + C) / D) for one constant C. A negative x gives the negated result of |x|
with C - 1. Adding a magic number to x * (M / D) + C / D leaves that floor in the sum's high word.
As in `float_requant`, this is used only where its error is proved too small to move any step.
"""

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.requantize import (
    MAX_FLOAT_LEFT_SHIFT,
    MAX_FLOAT_SHIFT,
    Requantizer,
    bounded,
    parameters,
    step_gaps,
    with_zero_point,
)
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.lang import F64, I32, Value
from roundel.lang.targets import Isa

#: The low word of a double from 2**20 to 2**21 is exactly its fraction.
_MAGIC = 1.5 * 2**20
_MAGIC_HIGH_WORD = int(np.float64(_MAGIC).view(np.int64)) >> 32
#: The offset and the sum are each rounded by up to 2**-33, and the product by far less.
_ERROR = 2.0**-32 + 2.0**-40


@Formula
def _multiply_floor(_: Isa, x: Value, signed: bool, slope: Value, offset: Value) -> Value:
    """`x` is int32, or float32 that holds a whole number and is never a negative zero."""
    sign = x.bitcast(I32) >> 31 if signed else 0
    if signed:
        x = x.math("fabs") if x.type.is_float else (x ^ sign) - sign
    x = x.splat(slope.lanes)
    # Each half fills a vector, and LLVM would convert the whole lane by lane.
    half = max(x.lanes // 2, 1)
    words = [
        (x.lanes_from(n, half).to(F64) * slope.lanes_from(n, half) + offset.lanes_from(n, half))
        for n in range(0, x.lanes, half)
    ]
    high_words = words[0].bitcast(I32).shuffle(range(1, 2 * x.lanes, 2), words[-1].bitcast(I32))
    return ((high_words - _MAGIC_HIGH_WORD) ^ sign) - sign


def double_requant(
    requantizer: Requantizer, least: Array, greatest: Array, to_unsigned: int
) -> tuple[Array, Expression] | None:
    """Returns an offset to add to the accumulators and the expression, if that is exact.

    The accumulators lie from `least` to `greatest`, and adding `to_unsigned` makes the output
    unsigned.
    """
    multiplier, zero_point, bounds = requantizer
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
    shift, left = np.maximum(-exponent, 0), np.maximum(exponent, 0)
    low, high = (int(bound) - zero_point for bound in bounds)
    if left.max() > MAX_FLOAT_LEFT_SHIFT or (np.maximum(-least, greatest) << left).max() > 2**30:
        return None
    lowest, highest = multiplier.apply(least), multiplier.apply(greatest)
    is_constant = np.clip(lowest, low, high) == np.clip(highest, low, high)
    # The sum with the magic number must stay positive, for its bits to be in the order of values.
    if not (is_constant | ((shift <= MAX_FLOAT_SHIFT) & (lowest > -(2**20)))).all():
        return None
    mantissa = np.where(is_constant, 2**30, mantissa << left)
    shift = np.where(is_constant, 1, shift)
    divisor = 1 << (31 + shift)
    constant = 2**30 + np.where(shift > 0, divisor // 2, 0)
    signed = low < 0
    sides = [(constant, high)]
    if signed:
        sides.append((constant - 1, -low))
    gaps = [step_gaps(mantissa, divisor, side, range(1, last + 1)) for side, last in sides]
    above, below = np.min(gaps, axis=0)
    if not (is_constant | (_ERROR * divisor < (above + below) / 2)).all():
        return None
    slope = np.where(is_constant, 0, mantissa / divisor)
    offset = (constant + (below - above) / 2) / divisor
    offset = np.where(is_constant, np.clip(lowest, low, high), offset)
    quantized = _multiply_floor(RESULT, signed, *parameters(np.float64, slope, _MAGIC + offset))
    stored = with_zero_point(quantized, zero_point, to_unsigned, fits_int16=False)
    # A constant channel's accumulators are made positive, so that its result keeps its sign.
    added = np.where(is_constant, -least, 0)
    return added, bounded(stored, bounds)
