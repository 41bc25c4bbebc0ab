"""A layer's weights, bias and output arithmetic, prepared for whichever kernel will use them."""

from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.requantize import (
    Requantizer,
    cheapest_requant,
    float_requant,
    parameters,
    single_shift_requant,
)
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, Type, Value
from roundel.lang.targets import Isa, Target
from roundel.lang.values import Operand
from roundel.ops.nn.weighted import WideFactors
from roundel.ops.numerics.fixed_point import Multiplier


@Formula
def _widened_sum(_: Isa, x: Value, *others: Value) -> Value:
    return sum((other.to(I64) for other in others), x.to(I64))


@Formula
def _scaled_wide(_: Isa, x: Value, mantissa: Value, shift: Value, zero_point: Operand) -> Value:
    half = x.builder.constant(shift.type, 1) << (shift - 1)
    return (((x * mantissa + half) >> shift) + zero_point).to(I32)


def byte_offset(filters: Array, least: int = -128) -> int | None:
    """A number that makes bytes of the weights, and is one itself. None are below `least`."""
    offset = min(127 - int(filters.max()), 127)
    return offset if min(offset, int(filters.min()) + offset) >= least else None


@dataclass(frozen=True)
class GemmOperands:
    """Integer operands with no multiplier leave their plain sums, bias included, as the result."""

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
    #: Whether sums have 64 bits. Otherwise they wrap at 32.
    wide: bool = False

    @property
    def is_float(self) -> bool:
        return self.weights.dtype is DType.FLOAT32

    @property
    def is_packable(self) -> bool:
        """Whether there is one set of weights, and all about it is known when compiling."""
        shared = all(stride == 0 for stride in self.weights.strides[:-4])
        known = self.weights.value is not None and (not self.bias or self.bias.value is not None)
        return shared and known

    @cached_property
    def filters(self) -> Array:
        """Packable weights as [output channels, height, width, input channels].

        Integers have lost their zero point, and are in the narrowest type that holds them.
        """
        view = self.weights
        value = view.restrided(view.shape[-4:], view.strides[-4:]).value
        assert value is not None
        if self.is_float or (value.dtype == np.int8 and not self.weight_zero_point):
            return value
        steps = value.astype(np.int32) - self.weight_zero_point
        fitting = (t for t in (np.int8, np.int16) if (steps.astype(t) == steps).all())
        return steps.astype(next(fitting, np.int32))

    def accumulator_bound(self) -> Array:
        """For each channel of packable weights, the most that any sum of its products can be."""
        least, greatest = self.input_limits
        # Bytes may be stored flipped, and any input may or may not have lost its zero point.
        largest = max(255, -least, greatest) + abs(self.input_zero_point) * (greatest > 255)
        return np.asarray(largest * np.abs(self.filters, dtype=np.int64).sum(axis=(1, 2, 3)))

    @cached_property
    def weight_sums(self) -> Array:
        """Of each channel's weights."""
        return np.asarray(self.filters.sum(axis=(1, 2, 3), dtype=np.int64))

    def accumulators_at_zero(self) -> Array:
        """Each channel's sum, with its `start`, for inputs that are all stored as 0."""
        bias = self.initial_accumulators.value if self.initial_accumulators else None
        return np.asarray((0 if bias is None else bias) - self.input_zero_point * self.weight_sums)

    def accumulator_limits(self) -> tuple[Array, Array]:
        """The least and the greatest that each channel's sum can be."""
        positive = np.maximum(self.filters, 0).sum(axis=(1, 2, 3), dtype=np.int64)
        negative, at_zero = self.weight_sums - positive, self.accumulators_at_zero()
        low, high = self.input_limits
        return (
            at_zero + low * positive + high * negative,
            at_zero + high * positive + low * negative,
        )

    @cached_property
    def accumulator_type(self) -> Type:
        """What a kernel adds in. Wide sums often fit 32 bits until they meet their bias."""
        if self.is_float:
            return F32
        return (
            I64
            if self.wide and not (self.is_packable and (self.accumulator_bound() < 2**31).all())
            else I32
        )

    @property
    def initial_accumulators(self) -> View | None:
        """Where sums of products without zero points begin."""
        return None if self.wide else self.bias

    def output_expression(self, sums: Expression) -> Expression:
        """From those sums to the output."""
        if self.wide:
            sums = _widened_sum(sums, *filter(None, [self.bias]))
        if self.multiplier is None:
            return clamp(sums, *self.bounds)
        if not self.wide:
            return self._rescaling(self.multiplier).of(sums)
        mantissa, shift, limit = WideFactors.of(self.multiplier)
        if not self._stays_within(limit):
            sums = clamp(sums, *parameters(np.int64, -limit, limit))
        numbers = parameters(np.int64, mantissa, shift, self.output_zero_point)
        return clamp(_scaled_wide(sums, *numbers), *self.bounds)

    def _stays_within(self, limit: Array) -> bool:
        """Whether the magnitude of each channel's sum, with its bias, is proved not to pass it."""
        if not self.is_packable:
            return False
        bias = self.bias.value if self.bias else None
        offsets = 0.0 if bias is None else np.abs(bias.astype(np.float64))
        return bool((self.accumulator_bound() + offsets <= limit).all())

    def bounded_output_expression(self, target: Target, reach: int) -> Expression:
        """The same for sums of at most that magnitude, without a bias, if a cheap form fits."""
        if self.multiplier and not self.bias and self.output_type in (DType.INT8, DType.UINT8):
            rescaling, flip = self._rescaling(self.multiplier), -self.output_type.limits[0]
            if self.multiplier.mantissa.size == 1 and (
                proved := cheapest_requant(
                    target.isa, rescaling, RESULT, np.array([-reach, reach]), flip
                )
            ):
                return proved
        return self.output_expression(RESULT)

    def _rescaling(self, multiplier: Multiplier) -> Requantizer:
        return Requantizer(multiplier, self.output_zero_point, self.bounds)

    def fold_zero_points(self, target: Target, stored_bias: int) -> tuple[View | None, Expression]:
        """Where sums begin and how they end, if packed weights meet inputs just as stored."""
        if self.is_float:
            return self.bias, self.output_expression(RESULT)
        start, expression = self.accumulators_at_zero() - stored_bias * self.weight_sums, None
        to_bytes = self.output_type in (DType.INT8, DType.UINT8)
        if (
            target.isa.lanes > 1
            and not target.options.minimize_ram
            and self.multiplier
            and to_bytes
            and not self.wide
        ):
            least, greatest = self.accumulator_limits()
            rescaling, flip = self._rescaling(self.multiplier), -self.output_type.limits[0]
            if target.isa.has_fma_round_down and (
                proved := float_requant(rescaling, least, greatest, flip)
            ):
                start, expression = start + proved[0], proved[1]
            else:
                expression = single_shift_requant(target.isa, rescaling, least, greatest, flip)
        starts = start.astype(np.int64 if self.accumulator_type == I64 else np.int32)
        return View.constant(starts), expression or self.output_expression(RESULT)
