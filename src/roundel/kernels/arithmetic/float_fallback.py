"""Converts to float32 and back, for the operators that `ops.numerics.float_fallback` describes."""

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.formulas import clamp, quantize, subtract
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.lang import F32, Value
from roundel.lang.targets import Isa
from roundel.ops.core.fused_activation import Activation, stored_bounds
from roundel.ops.numerics.float_fallback import to_float32


@Formula
def as_float(_: Isa, x: Value) -> Value:
    return x.to(F32)


def subtract_zero_point(tensor: Tensor, x: Expression = RESULT) -> Expression:
    """Subtracts the tensor's zero point from its stored values, keeping their width."""
    return subtract(x, tensor.zero_point)


def round_to_output(
    x: Expression, output: Tensor, activation: Activation = Activation.NONE, unit: float = 1.0
) -> Expression:
    if output.dtype is not DType.FLOAT32:
        step = parameters(np.float32, to_float32(output.scale / unit))
        x = quantize(x, *step, *parameters(np.int32, output.zero_point))
    return clamp(x, *stored_bounds(activation, output))
