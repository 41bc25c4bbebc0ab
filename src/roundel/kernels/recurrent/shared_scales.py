"""Requantizes products that share their weights, without a table of multipliers for each.

Each step of an unrolled network has its own scales, so its per-channel multipliers would take more
flash than the weights. They are the weights' scales times one ratio, and are rebuilt from those as
they are needed. A byte for each channel holds its shift and makes its mantissa exact.
"""

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.arithmetic.requantize import bounded, parameters
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.operands import GemmOperands, scaled_in_halves
from roundel.kernels.view import View
from roundel.lang import Value
from roundel.lang.targets import Isa
from roundel.ops.numerics.fixed_point import INT32_MAX, Multiplier, doubling_high_multiply

#: A channel's byte has its right shift in this many bits, below a signed correction.
_SHIFT_BITS = 5
_SHIFT_MASK = (1 << _SHIFT_BITS) - 1
#: Rounding the ratio up by this much keeps an estimate on its mantissa's side of a power of two.
_RATIO_MARGIN = 1


@Formula
def _mantissa(isa: Isa, code: Value, of_weights: Value, of_ratio: Value) -> Value:
    estimate = isa.high_multiply(of_weights, of_ratio)
    return (estimate << (1 - (estimate >> 30))) + (code >> _SHIFT_BITS)


@Formula
def _scaled(isa: Isa, x: Value, mantissa: Value, code: Value) -> Value:
    return isa.rounding_shift(isa.high_multiply(x, mantissa), code & _SHIFT_MASK)


@Formula
def _scaled_to_int16(isa: Isa, x: Value, mantissa: Value, code: Value) -> Value:
    """Follows `Int64Requantization`, whose shift is 15 more."""
    short = isa.extreme(((mantissa >> 15) + 1) >> 1, 2**15 - 1, greater=False)
    return scaled_in_halves.compute(isa, x, short, (code & _SHIFT_MASK) - 2)


@Formula
def _centred(_: Isa, sums: Value, weight_sums: Value, negated_zero_point: Value) -> Value:
    return weight_sums * negated_zero_point + sums


def _narrowest(values: Array) -> View:
    """Stores integers, one for each channel, in 16 bits if they fit."""
    return parameters(np.int16 if np.abs(values).max() < 2**15 else np.int32, values)[0]


def _encode(multiplier: Multiplier, scales: Array, ratio: float) -> tuple[View, ...] | None:
    """Returns the operands of `_mantissa`, or None if some multiplier does not fit a byte."""
    of_weights = Multiplier.of(scales).mantissa
    of_ratio = np.minimum(Multiplier.of(ratio).mantissa + _RATIO_MARGIN, INT32_MAX)
    estimate = doubling_high_multiply(of_weights, of_ratio)
    correction = multiplier.mantissa - (estimate << (1 - (estimate >> 30)))
    codes = (correction << _SHIFT_BITS) + multiplier.right_shift
    if multiplier.exponent.max() > 0 or (codes.astype(np.int8) != codes).any():
        return None
    return (
        *parameters(np.int8, codes),
        *parameters(np.int32, of_weights),
        *parameters(np.int32, of_ratio),
    )


def shared_output_expression(
    operands: GemmOperands, scales: Array, ratio: float, sums: Expression
) -> Expression:
    """Returns a layer's epilogue for sums with no bias, of inputs that keep their zero point.

    `scales` are the weights', and `ratio` is the input's scale over the output's.
    """
    assert operands.multiplier is not None
    if operands.input_zero_point or not operands.wide:
        (negated,) = parameters(np.int32, -operands.input_zero_point)
        sums = _centred(sums, _narrowest(operands.weight_sums), negated)
    bias = operands.bias.value if operands.bias else None
    total = sums if bias is None or not bias.any() else add(sums, _narrowest(bias))
    encoded = _encode(operands.multiplier, scales, ratio) if scales.size > 1 else None
    if not operands.wide:
        if encoded is None:
            return operands.output_expression(total)
        scaled = _scaled(total, _mantissa(*encoded), encoded[0])
        return bounded(
            add(scaled, *parameters(np.int32, operands.output_zero_point)), operands.bounds
        )
    narrow = operands.narrow_output_expression(sums)
    if narrow is None or encoded is None:
        return narrow or operands.output_expression(sums)
    return clamp(_scaled_to_int16(total, _mantissa(*encoded), encoded[0]), *operands.bounds)
