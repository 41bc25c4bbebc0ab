"""Converts from one tensor's scale and zero point to another's, and to and from real numbers."""

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic import casts, formulas
from roundel.kernels.arithmetic.fixed_point_functions import shifted_half_up
from roundel.kernels.arithmetic.formulas import add, clamp, subtract
from roundel.kernels.arithmetic.requantize import parameters, scaled
from roundel.kernels.expression import Expression, Formula
from roundel.lang import I32, I64, Value, maximum, minimum, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.math.conversion import Requantization, needs_rescaling
from roundel.ops.math.elementwise import zero_points_of
from roundel.ops.numerics.fixed_point import Multiplier


def centred(x: Expression, tensor: Tensor) -> Expression:
    """Subtracts the zero point, which may be per channel along the last axis."""
    return subtract(x, *parameters(np.int32, zero_points_of(tensor)))


def saturated(relative: Expression, tensor: Tensor) -> Expression:
    """Adds the zero point, and clamps to the tensor's type."""
    stored = add(relative, *parameters(np.int32, zero_points_of(tensor)))
    return stored if tensor.dtype is DType.INT32 else clamp(stored, *tensor.dtype.limits)


def rescaled(x: Expression, source: Tensor, destination: Tensor) -> Expression:
    """Requantizes x unless both tensors are quantized alike, as the reference's `rescale` does."""
    return requantized(x, source, destination) if needs_rescaling(source, destination) else x


def requantized(x: Expression, source: Tensor, destination: Tensor) -> Expression:
    conversion = Requantization.between(source, destination)
    relative, multiplier = centred(x, source), conversion.multiplier
    if conversion.may_overflow_int32:
        numbers = multiplier.mantissa, conversion.wide_shift, conversion.zero_point
        return _scaled_to_int32(relative, *parameters(np.int64, *numbers))
    return saturated(scaled(relative, multiplier, _max_distance(source)), destination)


def _max_distance(tensor: Tensor) -> int:
    """Bounds the distance of a stored value from the zero point."""
    least, greatest = tensor.dtype.limits
    return int(greatest - least)


@Formula
def _scaled_to_int32(_: Isa, x: Value, mantissa: Value, shift: Value, zero_point: Value) -> Value:
    stored = shifted_half_up(x.to(I64) * mantissa, shift) + zero_point
    return minimum(maximum(stored, I32.limits[0]), I32.limits[1]).to(I32)


@Formula
def _prelu(isa: Isa, x: Value, alpha: Operand, *numbers: Value) -> Value:
    negative = x < 0
    mantissa, left, right, *limit = (
        select(negative, below, above)
        for above, below in zip(numbers[::2], numbers[1::2], strict=True)
    )
    product = select(negative, x * alpha, x)
    if limit:
        product = minimum(maximum(product, limit[0]), limit[1])
    return isa.rounding_shift(isa.high_multiply(product << left, mantissa), right)


def quantized_prelu(
    x: Expression,
    source: Tensor,
    alpha: Expression,
    multipliers: tuple[Multiplier, Multiplier],
    destination: Tensor,
) -> Expression:
    """Rescales x by the first multiplier or, below its zero point, x * alpha by the second."""
    # Both x and alpha are within 16 bits of their zero points.
    largest = _max_distance(source)
    may_saturate = multipliers[0].saturates(largest) or multipliers[1].saturates(largest << 16)
    above, below = (
        parameters(
            np.int32,
            m.mantissa,
            m.left_shift,
            m.right_shift,
            *(m.input_limits if may_saturate else ()),
        )
        for m in multipliers
    )
    numbers = [number for pair in zip(above, below, strict=True) for number in pair]
    return saturated(_prelu(centred(x, source), alpha, *numbers), destination)


def _quantization_parameters(tensor: Tensor) -> tuple[Expression, ...]:
    return *parameters(np.float32, tensor.scales), *parameters(np.int32, zero_points_of(tensor))


def quantized(x: Expression, tensor: Tensor) -> Expression:
    if tensor.dtype is DType.INT32:
        return casts.quantize_to_int32(x, *_quantization_parameters(tensor))
    return clamp(formulas.quantize(x, *_quantization_parameters(tensor)), *tensor.dtype.limits)


def dequantized(x: Expression, tensor: Tensor) -> Expression:
    return formulas.dequantize(x, *_quantization_parameters(tensor))
