"""Declares CONV_3D and CONV_3D_TRANSPOSE, over NDHWC volumes, by 2-D convolutions of planes."""

from roundel.ir import DType, Tensor
from roundel.ir.dims import format_shape
from roundel.ir.guards import must_equal
from roundel.ops.composite.base import Composite
from roundel.ops.composite.convolution import convolve, convolve_transposed, full_length
from roundel.ops.composite.padding import Pads
from roundel.ops.composite.windows import Window, checked_window_axes
from roundel.ops.core.checks import INDEX_TYPES, expect, expect_equal, expect_rank, known_list
from roundel.ops.core.declaration import require_static
from roundel.ops.core.fused_activation import Activation, apply_activation
from roundel.ops.core.registry import operator
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, int32s

_F32 = DType.FLOAT32
#: From [depth, height, width, a, b] to [b, a, depth, height, width].
_TAPS_LAST = (4, 3, 0, 1, 2)


class VolumeConvolution(Composite):
    padding: Padding = Padding.SAME
    stride_d: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_d_factor: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1
    fused_activation_function: Activation = Activation.NONE

    def window_axes(
        self, x: Value, weights: Value, bias: Value | None, *, input_axis: int
    ) -> list[WindowAxis]:
        """Checks the shapes of the operands, and returns the window."""
        expect_rank(x.tensor, 5)
        expect_rank(weights.tensor, 5)
        inputs, outputs = weights.shape[3:] if input_axis == 3 else weights.shape[:2:-1]
        expect_equal("the input channel count", x.tensor, x.shape[4], weights.tensor, inputs)
        if bias:
            expect_equal("the channel count", bias.tensor, bias.size, weights.tensor, outputs)
        return checked_window_axes(
            [require_static(taps) for taps in weights.shape[:3]],
            (self.stride_d, self.stride_h, self.stride_w),
            (self.dilation_d_factor, self.dilation_h_factor, self.dilation_w_factor),
        )


@operator("CONV_3D", options="Conv3DOptions")
class Conv3D(VolumeConvolution):
    """Convolves NDHWC volumes. Filters are [depth, height, width, in, out]."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None

    signatures = ((_F32,),)
    litert = Support()

    def define(self, x: Value, weights: Value, bias: Value | None) -> Value:
        axes = self.window_axes(x, weights, bias, input_axis=3)
        window = Window(axes, None if self.padding is Padding.SAME else [(0, 0)] * 3)
        y = convolve(
            x.moveaxis(-1, 1), weights.transpose(_TAPS_LAST), bias and bias.ravel(), window
        )
        return apply_activation(y.moveaxis(1, -1), self.fused_activation_function)


@operator("CONV_3D_TRANSPOSE", options="Conv3DOptions")
class Conv3DTranspose(VolumeConvolution):
    """The gradient of the CONV_3D that would take volumes of `output_shape`."""

    output_shape: Tensor
    weights: Tensor
    x: Tensor
    bias: Tensor | None

    signatures = ((INDEX_TYPES, _F32),)
    litert = Support()

    def define(self, output_shape: Value, weights: Value, x: Value, bias: Value | None) -> Value:
        axes = self.window_axes(x, weights, bias, input_axis=4)
        expect(output_shape.shape == (5,), f"tensor {self.output_shape} must have five entries")
        is_fixed = output_shape.array is not None
        # An output may be longer than what the windows cover, by less than a stride.
        pads = self._fixed_pads(x, axes) if is_fixed else [(0, axis.stride - 1) for axis in axes]
        y = convolve_transposed(
            x.moveaxis(-1, 1),
            weights.transpose(_TAPS_LAST),
            bias and bias.ravel(),
            Window(axes, list(pads)),
        ).moveaxis(1, -1)
        if not is_fixed:
            sizes = output_shape.astype(DType.INT32)
            slack = int32s([0, *(axis.stride - 1 for axis in axes), 0])
            begin = (y.runtime_shape() - slack - sizes).maximum(0).apply("FLOOR_DIV", 2)
            y = y.apply("SLICE", begin, sizes, shape=[y.shape[0], None, None, None, y.shape[4]])
        return apply_activation(y, self.fused_activation_function)

    def _fixed_pads(self, x: Value, axes: list[WindowAxis]) -> Pads:
        batch, *sizes, channels = shape = known_list(self.output_shape)
        problem = f"tensors {self.x} and {self.weights} cannot give the shape {format_shape(shape)}"
        expect(min(shape) > 0 and must_equal(channels, self.weights.shape[3]), problem)
        expect(must_equal(batch, x.shape[0]), problem)
        pads: Pads = []
        for axis, size, inputs in zip(axes, sizes, x.shape[1:4], strict=True):
            expect(must_equal(axis.outputs(size, self.padding), inputs), problem)
            before, _ = axis.pads(size, self.padding)
            pads.append((-before, size + before - full_length(axis, inputs)))
        return pads
