"""Implements the matrix multiplications inside recurrent operators: float, hybrid or integer."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_quantized,
    expect_quantized_weights,
    expect_rank,
)
from roundel.ops.core.declaration import require_static
from roundel.ops.core.fused_activation import without_zero_point
from roundel.ops.core.value import Value, concatenate
from roundel.ops.nn.weighted import requantize_int64
from roundel.ops.numerics.fixed_point import Multiplier, wrap32
from roundel.ops.numerics.hybrid import hybrid_product

Values: TypeAlias = Mapping[Tensor, Array]

#: The weights of a hybrid layer. Old converters wrote int8 values under the type uint8.
HYBRID = (DType.INT8, DType.UINT8)


def signed(weights: Array) -> Array:
    return weights.view(np.int8) if weights.dtype == np.uint8 else weights


def real(tensor: Tensor, values: Values) -> Array:
    """Returns the values of weights that even a hybrid layer uses as floats."""
    if tensor.dtype is DType.FLOAT32:
        return values[tensor]
    return np.asarray(signed(values[tensor]) * np.float32(tensor.scale))


@dataclass(frozen=True)
class Projection:
    """x @ weights.T + bias, with the results of several gates side by side."""

    #: Gives the input's type and scale. Its shape is not used.
    x: Tensor
    weights: tuple[Tensor, ...]
    #: One for each gate, or none.
    biases: tuple[Tensor, ...] = ()
    #: How a hybrid product quantizes its rows.
    asymmetric: bool = False
    #: The remaining fields say how integer accumulators are requantized.
    multiplier: Multiplier | None = None
    zero_point: int = 0
    bounds: tuple[float, float] = (-inf, inf)

    @property
    def is_hybrid(self) -> bool:
        return self.x.dtype is DType.FLOAT32 and self.weights[0].dtype is not DType.FLOAT32

    @property
    def units(self) -> int:
        """The number of outputs of each gate."""
        return require_static(self.weights[0].shape[0])

    @property
    def depth(self) -> int:
        return require_static(self.weights[0].shape[1])

    @property
    def size(self) -> int:
        return len(self.weights) * self.units * self.depth

    @property
    def weight_scales(self) -> Array:
        """The weights' scales, as [gate, unit]."""
        return np.array([np.broadcast_to(w.scales, self.units) for w in self.weights], np.float32)

    def check(self) -> None:
        first = self.weights[0]
        for weights in self.weights:
            expect_rank(weights, 2)
            expect(0 not in weights.shape, f"tensor {weights} is empty")
            for axis, what in enumerate(("the unit count", "the input size")):
                expect_equal(
                    what, first, require_static(first.shape[axis]), weights, weights.shape[axis]
                )
            expect(weights.dtype is first.dtype, f"tensors {first} and {weights} differ in type")
            if weights.dtype is not DType.FLOAT32:
                expect_quantized_weights(weights, 0)
                if weights.zero_point:
                    raise UnsupportedError("with weights that have a zero point")
        self.expect_one_per_unit(*self.biases)
        if self.x.dtype is not DType.FLOAT32:
            expect_quantized(self.x)

    def expect_one_per_unit(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            expect_equal("the unit count", self.weights[0], self.units, tensor, tensor.size)

    def expect_depth(self, tensor: Tensor, length: Dim) -> None:
        expect_equal("the input size", self.weights[0], self.depth, tensor, length)

    def apply(self, rows: Array, values: Values) -> Array:
        """Multiplies the rows by the weights and adds the bias, giving float64 or int64."""
        weights = signed(np.concatenate([values[tensor] for tensor in self.weights]))
        biases = [values[tensor].reshape(-1) for tensor in self.biases]
        bias = np.concatenate(biases) if biases else 0
        if self.is_hybrid:
            scales = self.weight_scales.reshape(-1)
            sums = hybrid_product(
                rows.astype(np.float32), weights, scales, asymmetric=self.asymmetric
            )
        else:
            sums = without_zero_point(rows, self.x).astype(np.float64) @ weights.T
        if self.multiplier is None:
            return np.asarray(np.clip(sums + bias, *self.bounds))
        sums = sums.astype(np.int64) + bias
        if self.x.dtype is DType.INT16:
            quantized = requantize_int64(sums, self.multiplier, self.zero_point)
        else:
            quantized = self.multiplier.apply(wrap32(sums)) + self.zero_point
        return np.asarray(np.clip(wrap32(quantized), *self.bounds), np.int64)

    def decompose(self, rows: Value) -> Value:
        if self.weights[0].dtype is not DType.FLOAT32:
            raise UnsupportedError("with integer weights")
        weights, *more = map(rows.builder.value, self.weights)
        biases = [rows.builder.value(bias).reshape([self.units]) for bias in self.biases]
        bias = concatenate(biases, 0) if biases else None
        sums = rows.apply(
            "FULLY_CONNECTED", concatenate([weights, *more], 0), bias, keep_num_dims=True
        )
        return sums.clip(*self.bounds)
