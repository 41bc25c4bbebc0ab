"""Requantizes products that share their weights, without a table of multipliers for each.

Each step of an unrolled network has its own scales, so its per-channel multipliers would take more
flash than the weights. They are the weights' scales times one ratio, and are rebuilt from those as
they are needed. A byte for each channel holds its shift and makes its mantissa exact.
"""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.arithmetic.requantize import bounded, parameters
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.operands import GemmOperands, scaled_in_halves
from roundel.kernels.view import View
from roundel.lang import Value
from roundel.lang.targets import Isa
from roundel.lang.targets.dsp import Dsp
from roundel.ops.numerics.fixed_point import Multiplier, doubling_high_multiply

#: A channel's byte has its right shift less one in this many bits, below a signed correction.
SHIFT_BITS = 5
_SHIFT_MASK = (1 << SHIFT_BITS) - 1
#: Smaller accumulators can be doubled.
SMALL = 2**30


def _high_multiply(isa: Isa, small: Value, mantissa: Value) -> Value:
    if isinstance(isa, Dsp):
        return isa.small_high_multiply(small, mantissa, 0)
    return isa.high_multiply(small, mantissa)


@Formula
def _mantissa(isa: Isa, code: Value, of_weights: Value, of_ratio: Value) -> Value:
    """Normalizes the product of two mantissas, which is from 2**28 to 2**30, and corrects it."""
    estimate = _high_multiply(isa, of_weights, of_ratio)
    return (estimate << (2 - (estimate >> 29))) + (code >> SHIFT_BITS)


@Formula
def _to_int8(isa: Isa, x: Value, mantissa: Value, code: Value, addend: Value) -> Value:
    """Shifts all bits but the last, which `addend` rounds as it adds twice the zero point."""
    # Ties go away from zero, so a negative number loses one.
    high = _high_multiply(isa, x, mantissa) + (x >> 31)
    return ((high >> (code & _SHIFT_MASK)) + addend) >> 1


@Formula
def _to_int16(isa: Isa, x: Value, mantissa: Value, code: Value) -> Value:
    """Follows `Int64Requantization`, which rounds the mantissa to 15 bits."""
    short = isa.extreme(((mantissa >> 15) + 1) >> 1, 2**15 - 1, greater=False)
    return scaled_in_halves.compute(isa, x, short, (code & _SHIFT_MASK) - 1)


@Formula
def _centred(_: Isa, sums: Value, weight_sums: Value, negated_zero_point: Value) -> Value:
    return weight_sums * negated_zero_point + sums


def _narrowest(values: Array) -> View:
    """Stores integers, one for each channel, in 16 bits if they fit."""
    return parameters(np.int16 if np.abs(values).max() < 2**15 else np.int32, values)[0]


class FactoredMultipliers(NamedTuple):
    """A layer's multipliers, as the mantissas of two factors and a byte for each channel."""

    of_weights: Array
    of_ratio: int
    codes: Array

    @classmethod
    def of(
        cls, multiplier: Multiplier, scales: Array, ratio: float
    ) -> "FactoredMultipliers | None":
        """`scales` are the weights', and `ratio` is the input's scale over the output's.

        Returns None for a single multiplier, or if some channel's does not fit its byte.
        """
        # A scale is a float32, so halving its mantissa loses nothing.
        of_weights, of_ratio = Multiplier.of(scales).mantissa, Multiplier.of(ratio).mantissa
        estimate = doubling_high_multiply(of_weights >> 1, of_ratio)
        correction = multiplier.mantissa - (estimate << (2 - (estimate >> 29)))
        codes = (correction << SHIFT_BITS) + multiplier.right_shift - 1
        fits = multiplier.exponent.max() < 0 and (codes.astype(np.int8) == codes).all()
        if scales.size == 1 or not fits:
            return None
        return cls(of_weights, int(of_ratio.item()), codes.astype(np.int8))

    def expressions(self) -> tuple[Expression, View]:
        """Returns each channel's mantissa, and its byte."""
        (code,) = parameters(np.int8, self.codes)
        halved = parameters(np.int32, self.of_weights >> 1)
        return _mantissa(code, *halved, *parameters(np.int32, self.of_ratio)), code


def shared_output_expression(
    operands: GemmOperands, factors: FactoredMultipliers | None, sums: Expression
) -> Expression:
    """Returns a layer's epilogue for sums with no bias, of inputs that keep their zero point."""
    if operands.input_zero_point or not operands.wide:
        (negated,) = parameters(np.int32, -operands.input_zero_point)
        sums = _centred(sums, _narrowest(operands.weight_sums), negated)
    bias = operands.bias.value if operands.bias else None
    total = sums if bias is None or not bias.any() else add(sums, _narrowest(bias))
    rebuilt = factors.expressions() if factors else None
    if operands.wide:
        narrow = operands.narrow_output_expression(sums)
        if narrow is None or rebuilt is None:
            return narrow or operands.output_expression(sums)
        return clamp(_to_int16(total, *rebuilt), *operands.bounds)
    if rebuilt is None or np.abs(operands.accumulator_limits()).max() >= SMALL:
        return operands.output_expression(total)
    (addend,) = parameters(np.int32, 2 * operands.output_zero_point + 1)
    return bounded(_to_int8(total, *rebuilt, addend), operands.bounds)
