"""Prepares a layer's weights, bias and quantization parameters for the GEMM or depthwise kernel.

Zero-point folding: sum((x - z) * w) + bias equals sum(x * w) + (bias - z * sum(w)). With constant
weights the last term is known when compiling, so the K loop multiplies inputs as they are stored.
Constant weights also bound the accumulators, which allows a cheaper requantization.
"""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.arithmetic.double_requant import double_requant
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.arithmetic.requantize import (
    Requantizer,
    parameters,
    single_shift_requant,
)
from roundel.kernels.arithmetic.scalar_requant import scalar_requant
from roundel.kernels.arithmetic.single_fma import cheapest_requant, fma_requant
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, Type, Value
from roundel.lang.targets import Isa, Target
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.values import Operand
from roundel.ops.nn.weighted import Int64Requantization
from roundel.ops.numerics.fixed_point import Multiplier

#: The halves of `scaled_in_halves` drop 16 bits, and rounding needs one more.
LEAST_SHIFT_IN_HALVES = 17


@Formula
def _widened_sum(_: Isa, x: Value, *others: Value) -> Value:
    return sum((other.to(I64) for other in others), x.to(I64))


@Formula
def _scaled_wide(_: Isa, x: Value, mantissa: Value, shift: Value, zero_point: Operand) -> Value:
    mantissa, shift = mantissa.to(I64), shift.to(I64)
    half = x.builder.constant(shift.type, 1) << (shift - 1)
    return (((x * mantissa + half) >> shift) + zero_point).to(I32)


@Formula
def scaled_in_halves(_: Isa, x: Value, mantissa: Value, shift: Value) -> Value:
    """Requantizes an int32 by a 15-bit mantissa and a shift of `LEAST_SHIFT_IN_HALVES` + `shift`.

    A small core multiplies each half of x apart, since it has no cheap 64-bit product.
    """
    x, mantissa, shift = (value.to(I32) for value in (x, mantissa, shift))
    high = (x >> 16) * mantissa + ((x & 0xFFFF) * mantissa >> 16)
    return ((high >> shift) + 1) >> 1


def byte_offset(filters: Array, least: int = -128) -> int | None:
    """Finds an int8 to add to the weights so that all lie from `least` to 127, if there is one."""
    offset = min(127 - int(filters.max()), 127)
    return offset if min(offset, int(filters.min()) + offset) >= least else None


@dataclass(frozen=True)
class GemmOperands:
    """The weights, bias, quantization parameters and activation bounds of one layer.

    With integer operands and no multiplier, the result is the raw accumulator, bias included.
    """

    #: [*batch, output channels, height, width, input channels]
    weights: View
    bias: View | None = None
    bounds: tuple[float, float] = (-inf, inf)
    multiplier: Multiplier | None = None
    input_zero_point: int = 0
    weight_zero_point: int = 0
    output_zero_point: int = 0
    #: The least and greatest input, before its zero point is taken off.
    input_limits: tuple[int, int] = (-128, 127)
    output_type: DType = DType.INT8
    #: Whether the operator accumulates in 64 bits. Otherwise it wraps at 32.
    wide: bool = False
    #: Whether the model stores the weights in four bits.
    is_int4: bool = False
    #: Whether float operands are rounded to float16, and multiplied and summed in it.
    in_float16: bool = False

    @property
    def is_float(self) -> bool:
        return self.weights.dtype is DType.FLOAT32

    @property
    def is_packable(self) -> bool:
        """Whether the weights and bias are constant, and the same for the whole batch."""
        shared = all(stride == 0 for stride in self.weights.strides[:-4])
        known = self.weights.is_constant and (not self.bias or self.bias.is_constant)
        return shared and known

    @cached_property
    def filters(self) -> Array:
        """Packable weights as [output channels, height, width, input channels].

        Integers have their zero point subtracted, and are in the narrowest type that holds them.
        """
        value = self._stored_filters()
        if self.is_float or (value.dtype == np.int8 and not self.weight_zero_point):
            return value
        centred = value.astype(np.int32) - zero if (zero := self.weight_zero_point) else value
        greatest = max(~int(centred.min(initial=0)), int(centred.max(initial=0)))
        fitting = (t for t in (np.int8, np.int16) if greatest <= np.iinfo(t).max)
        return centred.astype(next(fitting, np.int32), copy=False)

    @property
    def filter_type(self) -> np.dtype[Any]:
        """The type of `filters`, for which floats need not be read."""
        return np.dtype(np.float32) if self.is_float else self.filters.dtype

    def transient_filters(self) -> Array:
        """Returns `filters` without keeping floats alive, since they may be computed on demand."""
        return self._stored_filters() if self.is_float else self.filters

    def _stored_filters(self) -> Array:
        view = self.weights
        value = view.restrided(view.shape[-4:], view.strides[-4:]).value
        assert value is not None
        return value

    def accumulator_bound(self) -> Array:
        """Bounds the magnitude of any partial sum of each channel's products, without the bias."""
        least, greatest = self.input_limits
        # Bytes may be stored as unsigned, and the zero point may or may not be subtracted yet.
        largest = max(255, -least, greatest)
        if greatest > 255:
            largest += abs(self.input_zero_point)
        return np.asarray(largest * np.abs(self.filters, dtype=np.int64).sum(axis=(1, 2, 3)))

    @cached_property
    def weight_sums(self) -> Array:
        """The sum of each output channel's weights."""
        return np.asarray(self.filters.sum(axis=(1, 2, 3), dtype=np.int64))

    def accumulators_at_zero(self) -> Array:
        """Returns each channel's accumulator when all inputs are 0: the folded bias."""
        bias = self.initial_accumulators.value if self.initial_accumulators else None
        return np.asarray((0 if bias is None else bias) - self.input_zero_point * self.weight_sums)

    def accumulator_limits(self) -> tuple[Array, Array]:
        """Returns the least and the greatest final accumulator of each channel."""
        positive = np.maximum(self.filters, 0).sum(axis=(1, 2, 3), dtype=np.int64)
        negative, at_zero = self.weight_sums - positive, self.accumulators_at_zero()
        low, high = self.input_limits
        return (
            at_zero + low * positive + high * negative,
            at_zero + high * positive + low * negative,
        )

    @cached_property
    def accumulator_type(self) -> Type:
        """The type to accumulate in. A wide layer often fits 32 bits until the bias is added."""
        if self.is_float:
            return F32
        return (
            I64
            if self.wide and not (self.is_packable and (self.accumulator_bound() < 2**31).all())
            else I32
        )

    @property
    def initial_accumulators(self) -> View | None:
        """The bias, without zero-point folding. A wide layer adds it in the epilogue instead."""
        return None if self.wide else self.bias

    def output_expression(self, accumulators: Expression) -> Expression:
        """Returns the general epilogue: requantization, if there is a multiplier, and the clamp."""
        if self.wide:
            accumulators = _widened_sum(accumulators, *filter(None, [self.bias]))
        if self.multiplier is None:
            return clamp(accumulators, *self.bounds)
        if not self.wide:
            return self._requantizer(self.multiplier).of(accumulators)
        mantissa, shift, limit = Int64Requantization.of(self.multiplier)
        if not self._stays_within(limit):
            accumulators = clamp(accumulators, *parameters(np.int64, -limit, limit))
        # These take flash for each channel, so they are stored narrow and widened as they load.
        numbers = parameters(np.int32, mantissa, shift)
        return clamp(_scaled_wide(accumulators, *numbers, self.output_zero_point), *self.bounds)

    def narrow_output_expression(self, accumulators: Expression) -> Expression | None:
        """Returns a wide layer's epilogue in 32-bit arithmetic, if that is exact."""
        if not self.wide or self.multiplier is None or self.output_zero_point:
            return None
        mantissa, shift, limit = Int64Requantization.of(self.multiplier)
        if shift.min() < LEAST_SHIFT_IN_HALVES or not self._stays_within(limit.clip(0, 2**31 - 1)):
            return None
        if self.bias and (bias := self.bias.value) is not None and bias.any():
            accumulators = add(accumulators, *parameters(np.int32, bias))
        numbers = parameters(np.int16, mantissa, shift - LEAST_SHIFT_IN_HALVES)
        return clamp(scaled_in_halves(accumulators, *numbers), *self.bounds)

    def _stays_within(self, limit: Array) -> bool:
        """Checks that no channel's accumulator, with its bias, can exceed `limit` in magnitude."""
        if not self.is_packable:
            return False
        bias = self.bias.value if self.bias else None
        offsets = 0.0 if bias is None else np.abs(bias.astype(np.float64))
        return bool((self.accumulator_bound() + offsets <= limit).all())

    def bounded_output_expression(self, target: Target, bound: int) -> Expression:
        """Returns a cheaper epilogue if one is exact for accumulators within ±`bound`."""
        if self.multiplier and not self.bias and self.output_type in (DType.INT8, DType.UINT8):
            requantizer, to_unsigned = (
                self._requantizer(self.multiplier),
                -self.output_type.limits[0],
            )
            if self.multiplier.mantissa.size == 1 and (
                proved := cheapest_requant(
                    target.isa, requantizer, RESULT, np.array([-bound, bound]), to_unsigned
                )
            ):
                return proved
        return self.output_expression(RESULT)

    def _requantizer(self, multiplier: Multiplier) -> Requantizer:
        return Requantizer(multiplier, self.output_zero_point, self.bounds)

    def fold_zero_points(
        self, target: Target, stored_offset: int
    ) -> tuple[View | None, Expression]:
        """Returns the bias with the input's zero point folded in, and the cheapest epilogue.

        The kernel then multiplies packed weights by the inputs as stored, which are `stored_offset`
        greater than the tensor's values.
        """
        if self.is_float:
            return self.bias, self.output_expression(RESULT)
        initial, expression = self.accumulators_at_zero() - stored_offset * self.weight_sums, None
        to_bytes = self.output_type in (DType.INT8, DType.UINT8)
        if (
            target.isa.lanes > 1
            and not target.options.minimize_ram
            and self.multiplier
            and to_bytes
            and not self.wide
        ):
            least, greatest = self.accumulator_limits()
            requantizer, to_unsigned = (
                self._requantizer(self.multiplier),
                -self.output_type.limits[0],
            )
            proved = None
            if target.isa.has_fma_round_down:
                proved = fma_requant(target.isa, requantizer, least, greatest, to_unsigned)
            elif not target.isa.has_lane_shifts:
                proved = double_requant(requantizer, least, greatest, to_unsigned)
            if proved:
                initial, expression = initial + proved[0], proved[1]
            else:
                expression = single_shift_requant(
                    target.isa, requantizer, least, greatest, to_unsigned
                )
        is_scalar_core = isinstance(target.isa, Microcontroller) and target.isa.lanes == 1
        if is_scalar_core and self.multiplier and to_bytes and not self.wide:
            requantizer = self._requantizer(self.multiplier)
            expression = scalar_requant(target.isa, requantizer, *self.accumulator_limits())
        starts = initial.astype(np.int64 if self.accumulator_type == I64 else np.int32)
        if self.wide and target.options.minimize_ram:
            expression = self.narrow_output_expression(RESULT)
        return View.constant(starts), expression or self.output_expression(RESULT)
