"""Declares CONV_2D and DEPTHWISE_CONV_2D, over NHWC images."""

from collections.abc import Iterator

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, DType
from roundel.ir.dims import divide_exactly, is_static, product, size_hint
from roundel.ir.guards import assume_equal, is_bound_in_run, must_be_at_most, must_equal, must_fit
from roundel.ir.tensor import MAX_TENSOR_BYTES
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import expect, expect_positive, expect_rank
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.registry import operator
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Gradients, Value
from roundel.ops.nn.weighted import Weighted
from roundel.ops.nn.window_gradients import WindowGeometry


class Convolution(Weighted):
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 4)
        expect(0 not in self.weights.shape, f"the filter {self.weights} is empty")
        expect_positive(
            stride_h=self.stride_h,
            stride_w=self.stride_w,
            dilation_h_factor=self.dilation_h_factor,
            dilation_w_factor=self.dilation_w_factor,
        )

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        _, height, width, _ = map(size_hint, self.weights.shape)
        return (
            WindowAxis(height, self.stride_h, self.dilation_h_factor),
            WindowAxis(width, self.stride_w, self.dilation_w_factor),
        )

    def infer(self) -> InferredShape:
        batch, height, width, depth = self.x.shape
        if not is_static(self.weights.shape):
            return [batch, None, None, self.channels]
        rows, columns = self.window_axes
        shape = [batch, rows.outputs(height, self.padding), columns.outputs(width, self.padding)]
        padded = height + rows.span, width + columns.span, depth
        most_elements = MAX_TENSOR_BYTES // self.x.dtype.numpy.itemsize
        if not is_static(padded):
            must_fit(padded, most_elements)
        elif size_hint(product(padded)) > most_elements:
            raise ModelError(
                f"tensor {self.x} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB once padded"
            )
        return [*shape, self.channels]

    def macs(self) -> Dim:
        return product([*self.output.shape[:3], self.weights.size])

    def taps(self, x: Array) -> Iterator[tuple[int, int, Array]]:
        """Yields each filter position with the input pixel that it multiplies for every output."""
        rows, columns = self.window_axes
        pads = [
            window_axis.pads(length, self.padding)
            for window_axis, length in zip(self.window_axes, x.shape[1:3], strict=True)
        ]
        padded = np.pad(x, [(0, 0), *pads, (0, 0)])
        _, height, width, _ = map(size_hint, self.output.shape)
        for row, column in np.ndindex(rows.taps, columns.taps):
            shifted = padded[:, row * rows.dilation :, column * columns.dilation :]
            yield row, column, shifted[:, :: rows.stride, :: columns.stride][:, :height, :width]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)


def _whole_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Requires a positive, whole quotient of two channel counts, and returns it.

    Kernels need both as numbers, so a symbolic one is assumed to keep the ratio of the hints if
    that is whole and not about data, and else to equal the other.
    """
    if not (must_be_at_most(1, divisor) and must_be_at_most(1, dividend)):
        return None
    ratio = divide_exactly(size_hint(dividend), size_hint(divisor))
    typical = ratio if ratio and not is_bound_in_run(dividend - divisor) else 1
    if assume_equal(dividend, divisor * typical):
        return typical
    return dividend // divisor if must_equal(dividend % divisor, 0) else None


@operator("CONV_2D", options="Conv2DOptions")
class Conv2D(Convolution):
    """Filters are [out, height, width, in]. Those shallower than the input split it into groups."""

    weight_channel_axis = 0
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        super().check()
        depth, filter_depth = self.x.shape[3], self.weights.shape[3]
        groups = _whole_quotient(depth, filter_depth)
        expect(
            groups and must_equal(self.channels % groups, 0),
            f"tensor {self.x} has {depth} channels, which the filter {self.weights} "
            "cannot split into equal groups",
        )

    def sums(self, x: Array, weights: Array) -> Array:
        channels, *_, depth = weights.shape
        groups = x.shape[3] // depth
        filters = weights.reshape(groups, -1, *weights.shape[1:])
        positions = [size_hint(dim) for dim in self.output.shape[:3]]
        sums = np.zeros((groups, np.prod(positions), channels // groups))
        for row, column, pixels in self.taps(x):
            grouped = pixels.reshape(-1, groups, depth).transpose(1, 0, 2)
            sums += grouped @ filters[:, :, row, column].transpose(0, 2, 1)
        return sums.transpose(1, 0, 2).reshape(*positions, channels)

    def vjp(self, g: Value, y: Value, x: Value, weights: Value, bias: Value | None) -> Gradients:
        geometry = WindowGeometry.over(x, self.window_axes, self.padding)
        filters = self.real_weights(weights)
        _, height, width, depth = weights.static_shape
        groups = require_static(x.shape[3]) // depth
        is_strided = self.stride_h * self.stride_w > 1
        if is_strided and groups == self.dilation_h_factor == self.dilation_w_factor == 1:
            by_x = g.builder.apply(
                "TRANSPOSE_CONV",
                g.builder.shape_value(x.shape),
                filters.transpose([3, 1, 2, 0]),
                g,
                None,
                dtype=DType.FLOAT32,
                shape=x.shape,
                padding=self.padding,
                stride_h=self.stride_h,
                stride_w=self.stride_w,
            )
        else:
            exchanged = filters.reshape([groups, -1, height * width, depth]).transpose([0, 3, 2, 1])
            filters = exchanged.reshape([x.shape[3], height, width, -1])
            by_x = geometry.image_gradient(self.name, x, g, filters)
        by_weights = geometry.filter_gradient(x, g, groups).transpose([3, 1, 2, 0])
        return [by_x, by_weights, self.bias_gradient(g, bias)]


@operator("DEPTHWISE_CONV_2D", options="DepthwiseConv2DOptions")
class DepthwiseConv2D(Convolution):
    """Filters are [1, height, width, out]. Each input channel feeds out / in adjacent outputs."""

    #: Written for other engines. The shapes decide, as they do in LiteRT.
    depth_multiplier: int = 1

    channel_axis = 3
    has_narrow_16x8_kernel = False
    weight_channel_axis = 3
    litert = Support()
    tflite_micro = Support()

    @property
    def quantizes_asymmetrically(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        expect(
            must_equal(self.weights.shape[0], 1), f"the filter {self.weights} must start with a 1"
        )
        expect(
            _whole_quotient(self.channels, self.x.shape[3]),
            f"the channels of the filter {self.weights} are no multiple of those of {self.x}",
        )

    def sums(self, x: Array, weights: Array) -> Array:
        repeated = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
        sums = np.zeros([size_hint(dim) for dim in self.output.shape])
        for row, column, pixels in self.taps(repeated):
            sums += pixels * weights[0, row, column]
        return sums

    def vjp(self, g: Value, y: Value, x: Value, weights: Value, bias: Value | None) -> Gradients:
        geometry = WindowGeometry.over(x, self.window_axes, self.padding)
        by_copy = geometry.image_gradient(self.name, x, g, self.real_weights(weights))
        if by_copy.shape != x.shape:
            by_copy = by_copy.reshape([*x.shape, -1]).sum(4, keepdims=True).reshape(x.shape)
        return [
            by_copy,
            geometry.filter_gradient(x, g, require_static(x.shape[3])),
            self.bias_gradient(g, bias),
        ]
