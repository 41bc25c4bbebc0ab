"""From one tensor's scale and zero point to another's, and to and from real numbers."""

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic import casts, formulas
from roundel.kernels.arithmetic.formulas import add, clamp, subtract
from roundel.kernels.arithmetic.rescale import parameters, scaled
from roundel.kernels.expression import Expression, Formula
from roundel.lang import Value, select
from roundel.lang.targets import Target
from roundel.lang.values import Operand
from roundel.ops.conversion import Requantization, needs_rescaling
from roundel.ops.elementwise import zero_points_of
from roundel.ops.fixed_point import Multiplier


def centred(x: Expression, tensor: Tensor) -> Expression:
    """Less the zero point, of which there may be one for each entry of the last axis."""
    return subtract(x, *parameters(np.int32, zero_points_of(tensor)))


def saturated(steps: Expression, tensor: Tensor) -> Expression:
    """Plus the zero point, and within the tensor's type."""
    stored = add(steps, *parameters(np.int32, zero_points_of(tensor)))
    return stored if tensor.dtype is DType.INT32 else clamp(stored, *tensor.dtype.limits)


def rescaled(x: Expression, source: Tensor, destination: Tensor) -> Expression:
    """What `ops.conversion.rescale` computes."""
    return requantized(x, source, destination) if needs_rescaling(source, destination) else x


def requantized(x: Expression, source: Tensor, destination: Tensor) -> Expression:
    _, reach, multiplier, *_ = Requantization.between(source, destination)
    steps = centred(x, source)
    if reach.min() < min(2 ** (8 * source.dtype.numpy.itemsize), 2**31 - 1):
        steps = clamp(steps, *parameters(np.int32, ~reach, reach))
    return saturated(scaled(steps, multiplier), destination)


@Formula
def _two_slopes(target: Target, x: Value, alpha: Operand, *numbers: Value) -> Value:
    negative = x < 0
    mantissa, left, right = (select(negative, numbers[n + 3], numbers[n]) for n in range(3))
    product = select(negative, x * alpha, x)
    return target.rounding_shift(target.high_multiply(product << left, mantissa), right)


def two_slopes(
    x: Expression,
    source: Tensor,
    alpha: Expression,
    multipliers: tuple[Multiplier, Multiplier],
    destination: Tensor,
) -> Expression:
    """x by the first multiplier or, below its zero point, x * alpha by the second."""
    numbers = [
        number
        for mantissa, exponent in multipliers
        for number in parameters(np.int32, mantissa, exponent.clip(0), (-exponent).clip(0))
    ]
    return saturated(_two_slopes(centred(x, source), alpha, *numbers), destination)


def _steps_of(tensor: Tensor) -> tuple[Expression, ...]:
    return *parameters(np.float32, tensor.scales), *parameters(np.int32, zero_points_of(tensor))


def quantized(x: Expression, tensor: Tensor) -> Expression:
    if tensor.dtype is DType.INT32:
        return casts.quantize_to_int32(x, *_steps_of(tensor))
    return clamp(formulas.quantize(x, *_steps_of(tensor)), *tensor.dtype.limits)


def dequantized(x: Expression, tensor: Tensor) -> Expression:
    return formulas.dequantize(x, *_steps_of(tensor))
