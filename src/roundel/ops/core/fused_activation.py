"""Applies fused activations, and the requantization that ends every quantized operator."""

from enum import IntEnum
from math import inf

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ops.core.declaration import Operator
from roundel.ops.core.value import Value
from roundel.ops.numerics.fixed_point import Multiplier, round_half_away, wrap32


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


_BOUNDS = {
    Activation.NONE: (-inf, inf),
    Activation.RELU: (0.0, inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


def real_bounds(activation: Activation) -> tuple[float, float]:
    return _BOUNDS[activation]


def stored_bounds(activation: Activation, output: Tensor) -> tuple[float, float]:
    """Returns the least and greatest value that `output` may store after the activation."""
    return stored_range(_BOUNDS[activation], output)


def stored_range(bounds: tuple[float, float], output: Tensor) -> tuple[float, float]:
    if output.dtype is DType.FLOAT32:
        return bounds
    with np.errstate(over="ignore"):
        quantized = round_half_away(np.array(bounds, np.float32) / np.float32(output.scale))
    low, high = np.clip(quantized + output.zero_point, *output.dtype.limits)
    return int(low), int(high)


def activate(x: Array, activation: Activation, output: Tensor) -> Array:
    return np.asarray(np.clip(x, *stored_bounds(activation, output)), output.dtype.numpy)


def apply_activation(x: Value, activation: Activation) -> Value:
    """Adds the activation to the graph as an operator of its own."""
    return x if activation is Activation.NONE else x.apply(activation.name)


def requantize(
    sums: Array, multiplier: Multiplier, output: Tensor, activation: Activation = Activation.NONE
) -> Array:
    """Rescales int32 accumulators to the output's scale. Overflow wraps, as on the device."""
    return activate(wrap32(multiplier.apply(wrap32(sums)) + output.zero_point), activation, output)


def without_zero_point(x: Array, tensor: Tensor) -> Array:
    """Subtracts the zero point, in a type wide enough that nothing rounds."""
    if tensor.dtype is DType.FLOAT32:
        return x.astype(np.float64)
    return np.asarray(x.astype(np.int64) - tensor.zero_point)


class Activated(Operator):
    """An operator that ends in a clamp."""

    fused_activation_function: Activation = Activation.NONE

    def check(self) -> None:
        if self.fused_activation_function not in _BOUNDS:
            raise UnsupportedError(f"with a fused {self.fused_activation_function.name}")

    @property
    def bounds(self) -> tuple[float, float]:
        return stored_bounds(self.fused_activation_function, self.output)

    def activate(self, x: Array) -> Array:
        return activate(x, self.fused_activation_function, self.output)

    def requantize(self, sums: Array, multiplier: Multiplier) -> Array:
        return requantize(sums, multiplier, self.output, self.fused_activation_function)
