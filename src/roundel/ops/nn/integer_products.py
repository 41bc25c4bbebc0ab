"""Declares ONNX's MatMulInteger and ConvInteger, whose input's zero point comes at run time.

They are the layers of a dynamically quantized model. Circle's integer layers have fixed zero points
and requantize their sums, so these are custom operators.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import ClassVar

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.dims import product
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import expect, expect_equal, expect_one_element, expect_rank, known
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import bind, custom_operator, make_node
from roundel.ops.core.shapes import Padding
from roundel.ops.core.value import Value
from roundel.ops.nn.convolution import Conv2D

#: Float32 holds any sum of so many products of two bytes exactly.
EXACT_TERMS = 256
_BYTES = DType.INT8, DType.UINT8


def sum_in_exact_parts(depth: int, step: int, part: Callable[[int, int], Value]) -> Value:
    """Adds float sums in int32. `part` takes the start and the length of a piece of the depth."""
    starts = range(0, max(depth, 1), step)
    total: Value = reduce(
        add, (part(start, min(step, depth - start)).astype(DType.INT32) for start in starts)
    )
    return total


class IntegerProduct(Operator):
    """The base of both. The weights are constant, and their first axis is the output channel."""

    x: Tensor
    weights: Tensor
    x_zero_point: Tensor
    #: One for all the weights, or one for each output channel.
    weight_zero_points: Tensor

    signatures = tuple((x, weights, x, weights, DType.INT32) for x in _BYTES for weights in _BYTES)
    weights_rank: ClassVar[int]
    ignores_scales = True
    defines_channels = True

    def check(self) -> None:
        expect_rank(self.weights, self.weights_rank)
        expect_one_element(self.x_zero_point)
        if not (self.weights.is_constant and self.weight_zero_points.is_constant):
            raise UnsupportedError("with weights that come at run time")
        expect(0 not in self.weights.shape, f"tensor {self.weights} is empty")
        expect(
            self.weight_zero_points.size in (1, self.channels),
            f"tensor {self.weight_zero_points} does not suit the channels of {self.weights}",
        )

    @property
    def channels(self) -> int:
        return self.weights.static_shape[0]

    @property
    def _zero_points_shape(self) -> list[int]:
        return [-1, *[1] * (self.weights_rank - 1)]

    def centered_weights(self) -> Array:
        zero_points = known(self.weight_zero_points).reshape(self._zero_points_shape)
        return np.asarray(np.subtract(known(self.weights), zero_points, dtype=np.int16))

    def macs(self) -> Dim:
        return product([*self.output.shape[:-1], self.weights.size])

    def sums(self, x: Array, weights: Array) -> Array:
        """Returns the sums, from float64 operands whose zero points are subtracted."""
        raise NotImplementedError

    def evaluate(self, x: Array, weights: Array, x_zero_point: Array, zero_points: Array) -> Array:
        centered = x.astype(np.float64) - x_zero_point.item()
        sums = self.sums(centered, self.centered_weights().astype(np.float64))
        return sums.astype(np.int64).astype(np.int32)

    def float_layer(self, x: Value, weights: Value) -> Value:
        raise NotImplementedError

    def in_floats(self, x: Value, weights: Value, x_zero_point: Value, zero_points: Value) -> Value:
        """Computes the same int32 sums with float layers, from the operands cast to float32."""
        x = x - x_zero_point.reshape([])
        weights = weights - zero_points.reshape(self._zero_points_shape)
        depth = self.weights.static_shape[-1]
        step = EXACT_TERMS // int(np.prod(self.weights.static_shape[1:-1]))
        if depth <= step:
            return self.float_layer(x, weights).astype(DType.INT32)
        if not step or x.shape[-1] != depth:
            raise UnsupportedError(f"with groups or windows of over {EXACT_TERMS} weights")

        def part(start: int, length: int) -> Value:
            return self.float_layer(*(side.narrow(-1, start, length) for side in (x, weights)))

        return sum_in_exact_parts(depth, step, part)


@custom_operator("RoundelMatMulInteger")
class MatMulInteger(IntegerProduct):
    """(x - x_zero_point) @ (weights - weight_zero_points).T, from bytes to int32"""

    weights_rank = 2

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 1, MAX_RANK)
        depth = self.weights.shape[1]
        expect_equal("the row length", self.x, self.x.shape[-1], self.weights, depth)

    def infer(self) -> InferredShape:
        return [*self.x.shape[:-1], self.channels]

    def sums(self, x: Array, weights: Array) -> Array:
        return np.asarray(x @ weights.T)

    def float_layer(self, x: Value, weights: Value) -> Value:
        return x.apply("FULLY_CONNECTED", weights, None, keep_num_dims=x.rank != 2)


def _image_shape(shape: Shape) -> Shape:
    return (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape


@custom_operator("RoundelConvInteger")
class ConvInteger(IntegerProduct):
    """CONV_2D(x - x_zero_point, weights - weight_zero_points), from bytes to int32

    A signal [batch, length, channel] counts as an image of one row, so that no RESHAPE comes
    between the layer and the operators that its epilogue takes.
    """

    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    weights_rank = 4

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 3, 4)
        is_one_row = self.x.rank == 4 or self.weights.shape[1] == 1
        expect(is_one_row, f"the filter {self.weights} has more rows than the signal {self.x}")

    @property
    def _options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.declared_options}

    @property
    def geometry(self) -> Conv2D:
        """The float convolution of the same shapes, which has the checks and the shape rule."""
        x, weights, output = (
            Tensor(tensor.name, DType.FLOAT32, _image_shape(tensor.shape))
            for tensor in (self.x, self.weights, self.output)
        )
        layer = bind(make_node(Conv2D.name, [x, weights], output, **self._options))
        assert isinstance(layer, Conv2D)
        return layer

    def infer(self) -> InferredShape:
        batch, *sizes = self.geometry.infer()
        return [batch, *sizes[1 - self.x.rank :]]

    def sums(self, x: Array, weights: Array) -> Array:
        sums = self.geometry.sums(x[:, np.newaxis] if x.ndim == 3 else x, weights)
        return sums.reshape(self.output.static_shape)

    def float_layer(self, x: Value, weights: Value) -> Value:
        bias = np.zeros(self.channels, np.float32)
        image = x.expand_dims(1) if x.rank == 3 else x
        sums = x.builder.apply(Conv2D.name, image, weights, bias, **self._options)
        return sums.squeeze(1) if x.rank == 3 else sums
