"""Builds requantization expressions on the rounding high multiply of the DSP extension and Helium.

They are the kernel language's counterparts of `requantize`'s assembly, and use its derivation. Each
applies only where the range of its operand shows that nothing overflows.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.arithmetic.requantize import Requantizer, bounded, parameters, scaled
from roundel.kernels.cortex_m.requantize import ChannelParams, Int16RequantEmitter
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.gemm.operands import GemmOperands
from roundel.lang import I32, Value
from roundel.lang.targets import Isa
from roundel.lang.targets.dsp import Dsp
from roundel.lang.values import Operand
from roundel.ops.nn.weighted import Int64Requantization, requantize_int64
from roundel.ops.numerics.fixed_point import Multiplier

#: Smaller numbers can be doubled, or have a rounding term and a zero point added, in int32.
_SMALL = 2**30

#: The least and the greatest value of an expression.
Limits: TypeAlias = tuple[int, int]


@Formula
def _high_word(isa: Isa, x: Value, factor: Value) -> Value:
    assert isinstance(isa, Dsp)
    return isa.rounded_high_word(x, factor)


@Formula
def _high_multiply(isa: Isa, x: Value, can_double: bool, mantissa: Value, addend: Operand) -> Value:
    assert isinstance(isa, Dsp)
    if not can_double:
        return isa.high_multiply(x.to(I32), mantissa) + addend
    return isa.small_high_multiply(x.to(I32), mantissa, addend)


@Formula
def _shifted(_: Isa, high: Value, shift: Value, *signed: Value) -> Value:
    return (high + (signed[0].to(I32) >> 31) if signed else high) >> shift


def _scaled_small(
    x: Expression, multiplier: Multiplier, limits: Limits, zero_point: int, *, signed: bool
) -> Expression | None:
    """Returns x * multiplier + zero_point, exact for negative x only if `signed`, or None."""
    shift, (least, greatest) = -multiplier.exponent, limits
    if max(-least, greatest) > _SMALL or shift.min() < 0:
        return None
    if signed and shift.min() == 0 < shift.max():
        return None
    addend = (zero_point << shift) + ((1 << shift) >> 1)
    if np.abs(addend).max() >= _SMALL:
        return None
    mantissa, addends, shifts = parameters(np.int32, multiplier.mantissa, addend, shift)
    high = _high_multiply(x, greatest < _SMALL, mantissa, addends if addend.any() else 0)
    return _shifted(high, shifts, *([x] if signed else [])) if shift.any() else high


def scaled_within(x: Expression, multiplier: Multiplier, limits: Limits) -> Expression:
    """Multiplies an x that lies within the limits by a fixed-point multiplier."""
    return _scaled_small(x, multiplier, limits, 0, signed=True) or scaled(x, multiplier)


def requantized_within(x: Expression, requantizer: Requantizer, limits: Limits) -> Expression:
    """Requantizes an x that lies within the limits."""
    multiplier, zero_point, bounds = requantizer
    signed = limits[0] < 0 and bounds[0] < zero_point
    short = _scaled_small(x, multiplier, limits, zero_point, signed=signed)
    return bounded(short, bounds) if short else requantizer.of(x)


class Int16Layer(NamedTuple):
    """A 16x8 layer whose 64-bit accumulation and requantization can be done in 32 bits.

    The reference computes (sum * m + 2**(s - 1)) >> s with a 15-bit m. For s from 16 to 31 that is
    the rounded high word of sum * (m << (32 - s)).
    """

    filters: Array
    biases: Array
    #: In Q0.31, and below one half.
    multipliers: Array
    accumulator_bound: int

    @classmethod
    def of(cls, operands: GemmOperands) -> "Int16Layer | None":
        """Returns None for a layer that needs 64 bits, or is no 16x8 layer."""
        multiplier = operands.multiplier
        zero_points = operands.input_zero_point, operands.output_zero_point
        if not (operands.wide and multiplier and operands.is_packable) or any(zero_points):
            return None
        bias = operands.bias.value if operands.bias else None
        biases = np.zeros(1, np.int64) if bias is None else bias.astype(np.int64)
        if not -(2**46) < biases.min() <= biases.max() < 2**46:
            return None
        least, greatest = (sums + biases for sums in operands.accumulator_limits())
        lowest, highest = (
            np.clip(requantize_int64(sums, multiplier, 0), *operands.bounds).astype(np.int64)
            for sums in (least, greatest)
        )
        mantissa, shift, _ = Int64Requantization.of(multiplier)
        bound = np.maximum(-least, greatest)
        fits = (shift >= 16) & (shift <= 31) & (bound < 2**31)
        if (~fits & (lowest != highest)).any():
            return None
        # A channel with a constant output often has a huge bias or shift. It gets no weights, a
        # bias of four times that output, and a multiplier of a quarter.
        return cls(
            operands.filters * fits.reshape(-1, 1, 1, 1),
            np.where(fits, biases, 4 * lowest),
            np.where(fits, mantissa << (31 - shift).clip(0, 15), 2**29),
            int(np.where(fits, bound, 4 * abs(lowest)).max()),
        )

    def expression(self, bounds: tuple[float, float]) -> Expression:
        biases, factors = parameters(np.int32, self.biases, 2 * self.multipliers)
        return bounded(_high_word(add(RESULT, biases), factors), bounds)


def int16_channel_params(operands: GemmOperands) -> ChannelParams | None:
    """Returns a 16x8 layer as the depthwise assembly takes it, or None if it cannot."""
    layer = Int16Layer.of(operands)
    if layer is None or layer.accumulator_bound >= _SMALL or layer.filters.dtype != np.int8:
        return None
    low, high = map(int, operands.bounds)
    factors = np.stack(np.broadcast_arrays(layer.multipliers, low, high), axis=1)
    requant = Int16RequantEmitter((low, high))
    return ChannelParams(
        layer.filters, layer.biases, factors, layer.accumulator_bound, requant, operands.is_int4
    )
