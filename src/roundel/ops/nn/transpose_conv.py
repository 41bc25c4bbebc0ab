"""Declares transposed convolutions, in which each input pixel adds the filter to the output."""

from collections.abc import Callable

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, Tensor
from roundel.ir.dims import ceil_div, format_shape, is_static, maximum, product, size_hint
from roundel.ir.guards import assume_at_most, must_equal, must_fit
from roundel.ir.tensor import MAX_TENSOR_BYTES
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    INDEX_TYPES,
    expect,
    expect_equal,
    expect_positive,
    expect_rank,
    known_dims,
)
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.traits import Forms, Support
from roundel.ops.core.value import Gradients, Value
from roundel.ops.nn.weighted import WEIGHTED_TYPES, WeightedSum
from roundel.ops.nn.window_gradients import WindowGeometry


class TransposedConvolution(WeightedSum):
    """The base of transposed convolutions. Filters are [out, height, width, in]."""

    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1

    def check(self) -> None:
        super().check()
        x, weights, _ = self.operands
        expect_rank(x, 4)
        expect(0 not in weights.shape, f"the filter {weights} is empty")
        expect_positive(stride_h=self.stride_h, stride_w=self.stride_w)
        expect_equal("the input channel count", x, x.shape[3], weights, weights.shape[3])
        reaches = [s.reach(n) for s, n in zip(self.window_axes, x.shape[1:3], strict=True)]
        for shape in (x.shape[0], *reaches, self.channels), (*x.shape[:3], *weights.shape[:3]):
            if not is_static(shape):
                must_fit(shape, MAX_TENSOR_BYTES // 4)
            elif 4 * size_hint(product(shape)) > MAX_TENSOR_BYTES:
                limit = MAX_TENSOR_BYTES >> 30
                raise ModelError(f"its partial sums are over the limit of {limit} GiB")

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        _, height, width, _ = map(require_static, self.operands[1].shape)
        return WindowAxis(height, self.stride_h), WindowAxis(width, self.stride_w)

    def cropped(self, axis: int) -> Dim:
        """Returns how many rows (axis 1) or columns (axis 2) are cropped from the start."""
        raise NotImplementedError

    def macs(self) -> Dim:
        x, weights, _ = self.operands
        return product([*x.shape[:3], weights.size])

    def sums(
        self, x: Array, weights: Array, matmul: Callable[[Array, Array], Array] = np.matmul
    ) -> Array:
        row_axis, column_axis = self.window_axes
        top, left = size_hint(self.cropped(1)), size_hint(self.cropped(2))
        batch, height, width, channels = self.output.static_shape
        rows, columns = row_axis.reach(x.shape[1]), column_axis.reach(x.shape[2])
        shape = batch, max(rows, top + height), max(columns, left + width), channels
        spread = np.zeros(shape, x.dtype)
        for row, column in np.ndindex(row_axis.taps, column_axis.taps):
            targets = spread[:, row :: row_axis.stride, column :: column_axis.stride]
            targets[:, : x.shape[1], : x.shape[2]] += matmul(x, weights[:, row, column].T)
        return spread[:, top : top + height, left : left + width]

    def gradients(self, g: Value, x: Value, weights: Value, bias: Value | None) -> Gradients:
        geometry = WindowGeometry(
            *self.window_axes, *(require_static(self.cropped(n)) for n in (1, 2))
        )
        by_x = geometry.covered(g, x).apply(
            "CONV_2D",
            self.real_weights(weights).transpose([3, 1, 2, 0]),
            None,
            padding=Padding.VALID,
            stride_h=self.stride_h,
            stride_w=self.stride_w,
        )
        return [by_x, geometry.filter_gradient(g, x), self.bias_gradient(g, bias)]


@operator("TRANSPOSE_CONV", options="TransposeConvOptions")
class TransposeConv(TransposedConvolution):
    """The gradient of the CONV_2D that would take an image of `output_shape`."""

    output_shape: Tensor
    weights: Tensor
    x: Tensor
    bias: Tensor | None

    signatures = tuple((INDEX_TYPES, w, x, bias, output) for x, w, bias, output in WEIGHTED_TYPES)
    shape_inputs = ("output_shape",)
    quantized_forms = Forms.ALL_INTEGER
    weight_channel_axis = 0
    litert = Support()
    tflite_micro = Support()

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.x, self.weights, self.bias

    def infer(self) -> InferredShape:
        shape, batch = known_dims(self.output_shape), self.x.shape[0]
        expect(
            len(shape) == 4 and all(map(must_equal, shape[::3], (batch, self.channels))),
            f"its shape {format_shape(shape[:8])} should be [{batch}, H, W, {self.channels}]",
        )
        return [batch, *shape[1:3], self.channels]

    def cropped(self, axis: int) -> Dim:
        window_axis, length = self.window_axes[axis - 1], self.output.shape[axis]
        if self.padding is Padding.VALID:
            return 0
        reach = (ceil_div(length, window_axis.stride) - 1) * window_axis.stride + window_axis.span
        return maximum(reach - length, 0) // 2 if length else 0

    def evaluate(self, output_shape: Array, weights: Array, x: Array, bias: Array | None) -> Array:
        return self.evaluate_layer(x, weights, bias)

    def vjp(
        self, g: Value, y: Value, _: Value, weights: Value, x: Value, bias: Value | None
    ) -> Gradients:
        by_x, by_weights, by_bias = self.gradients(g, x, weights, bias)
        return [None, by_weights, by_x, by_bias]

    def vmap(self, batch: Batch) -> BatchResults:
        if not batch.varies_only(self, self.x):
            return None
        shape = batch.indices(batch.batched_shape(self.output))
        return batch.apply(self, x=batch.operand(self.x), output_shape=shape)


@custom_operator("Convolution2DTransposeBias")
class TransposeConvWithBias(TransposedConvolution):
    """MediaPipe's transposed convolution, whose output shape follows from its padding."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None

    signatures = WEIGHTED_TYPES[:1]
    litert = Support()

    def bind_options(self) -> None:
        """Reads the custom options, which are a C structure and not a FlexBuffer map."""
        stored = bytes(self.node.extras.get("custom_options", b""))
        expect(len(stored) >= 12, "its custom options lack the padding and the strides")
        padding, self.stride_w, self.stride_h = np.frombuffer(stored[:12], "<i4").tolist()
        expect(padding in (1, 2), f"its padding is {padding}, not 1 (SAME) or 2 (VALID)")
        self.padding = Padding(padding - 1)

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.x, self.weights, self.bias

    def _total_padding(self, axis: int) -> Dim:
        window_axis, length = self.window_axes[axis - 1], self.x.shape[axis]
        if self.padding is Padding.VALID or not length:
            return 0
        return maximum(window_axis.taps - (length - 1) % window_axis.stride - 1, 0)

    def infer(self) -> InferredShape:
        # The formulas for a symbolic size do not hold at 0.
        if not all(isinstance(n, int) or assume_at_most(1, n) for n in self.x.shape[1:3]):
            return [self.x.shape[0], None, None, self.channels]
        lengths = [
            self.window_axes[axis - 1].reach(self.x.shape[axis]) - self._total_padding(axis)
            for axis in (1, 2)
        ]
        return [self.x.shape[0], *lengths, self.channels]

    def cropped(self, axis: int) -> Dim:
        return self._total_padding(axis) // 2

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Array:
        return self.evaluate_layer(x, weights, bias)

    def vjp(self, g: Value, y: Value, x: Value, weights: Value, bias: Value | None) -> Gradients:
        return self.gradients(g, x, weights, bias)

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)
