"""Computes quantized results that TFLite does not define, in float32 with a final rounding.

Sums are taken in integers, and all else is correctly rounded operations in a fixed order, so the
bits are the same on every target.
"""

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops.core.fused_activation import Activation, activate
from roundel.ops.numerics.fixed_point import round_half_away

FLOAT_MAX = float(np.finfo(np.float32).max)


def to_float32(number: float) -> float:
    """Returns the nearest finite float32."""
    return float(np.float32(np.clip(number, -FLOAT_MAX, FLOAT_MAX)))


def round_to_output(
    x: Array, output: Tensor, activation: Activation = Activation.NONE, unit: float = 1.0
) -> Array:
    """Quantizes x times `unit` to the output's scale. A float output takes x as it is."""
    if output.dtype is not DType.FLOAT32:
        quantized = x / np.float32(to_float32(output.scale / unit))
        x = round_half_away(np.nan_to_num(quantized)) + output.zero_point
    return activate(x, activation, output)


def real_mean(terms: Array, axes: tuple[int, ...]) -> Array:
    """Returns the mean, keeping the axes. Integers are summed exactly, then divided in float32."""
    count = max(int(np.prod([terms.shape[axis] for axis in axes])), 1)
    sums = terms.sum(axis=axes, keepdims=True)
    if terms.dtype.kind == "f":
        return np.asarray(sums / count)
    return np.asarray(sums.astype(np.float32) / np.float32(count))


def rounded_quotient(sums: Array, counts: Array | int) -> Array:
    """Divides integers, rounding ties away from zero."""
    return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts))
