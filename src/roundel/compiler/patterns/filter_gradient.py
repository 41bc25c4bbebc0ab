"""Fuses the gradient of a convolution's filters into one kernel that needs no transposes.

Autodiff writes that gradient as a convolution of the transposed image by the transposed output
gradient. The kernel reads both in their original NHWC layout.
"""

from typing import NamedTuple

from roundel.compiler.patterns.operator_graph import (
    FusedOp,
    OperatorGraph,
    as_rearrangement,
    view_through,
)
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.conv.filter_gradient import ConvFilterGradient
from roundel.kernels.copy import Copy
from roundel.kernels.kernel import Kernel
from roundel.kernels.layout import Layout
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.view import Border, NeedsStaticShapeError, View, dense_strides, require_static
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.tensor.pad import Pad
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.ops.tensor.slicing import Slice

#: With fewer pixels, accumulators are stored too often, and transposing the images costs little.
_MIN_PIXELS = 48


class _Padded(NamedTuple):
    image: Tensor
    border: Border


class FilterGradient(FusedOp):
    """The gradient of a convolution's filters. Its inputs are the image and the output gradient."""

    name = "FILTER_GRADIENT"

    def __init__(self, anchor: Conv2D, x: _Padded, g: Tensor, after: Transpose | None) -> None:
        super().__init__(anchor, filter(None, [after]), [x.image, g], (after or anchor).outputs)
        self.convolution, self.border = anchor, x.border
        self.order = after.order if after else (0, 1, 2, 3)

    def macs(self) -> Dim:
        return self.convolution.macs()

    @classmethod
    def fuse_at(cls, op: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(op, Conv2D) or not _is_plain(op):
            return
        channels, height, width, batch = op.weights.static_shape
        groups = op.x.static_shape[3] // batch
        is_depthwise = groups == channels > 1 and op.x.shape[0] == 1
        if not is_depthwise and (groups > 1 or height * width < _MIN_PIXELS):
            return
        # Passes move transposes across padding, to wherever they cost less.
        outer = _unpadded(op.x, Border(), dataflow)
        x, g = (_untransposed(tensor, batch, dataflow) for tensor in (outer.image, op.weights))
        if x and g:
            consumer = dataflow.sole_consumer(op.output)
            after = (
                consumer if isinstance(consumer, Transpose) and as_rearrangement(consumer) else None
            )
            dataflow.fuse(cls(op, _unpadded(x, outer.border, dataflow), g, after))


def _is_plain(op: Conv2D) -> bool:
    return (
        all(t.dtype is DType.FLOAT32 and t.data is None and t.size for t in op.node.operands)
        and is_static([*op.x.shape, *op.weights.shape])
        and op.bias is None
        and op.padding is Padding.VALID
        and op.fused_activation_function is Activation.NONE
    )


def _untransposed(tensor: Tensor, batch: int, dataflow: OperatorGraph) -> Tensor | None:
    """Returns the NHWC source of a tensor laid out as [channel, height, width, group * image]."""
    depth, height, width, last = tensor.static_shape
    split_shape = (batch, height, width, last // batch, depth)
    steps: list[Transpose | Reshaping] = []

    def is_nhwc() -> bool:
        if (view := view_through(tensor, steps)) is None:
            return False
        try:
            view = view.reshaped([depth, *split_shape[1:4], batch]).transposed([4, 1, 2, 3, 0])
        except NeedsStaticShapeError:
            return False
        pairs = zip(split_shape, view.strides, dense_strides(split_shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in pairs)

    while True:
        if tensor.shape == (batch, height, width, last // batch * depth) and is_nhwc():
            return tensor
        if (producer := as_rearrangement(dataflow.producer(tensor))) is None:
            return None
        # Strides cannot express the last reshape, which joins each group to its images.
        if steps or isinstance(producer, Transpose):
            steps.insert(0, producer)
        tensor = producer.x


def _unpadded(tensor: Tensor, border: Border, dataflow: OperatorGraph) -> _Padded:
    """Looks back through zeros around the images, and through the dropping of their last pixels."""
    while producer := dataflow.producer(tensor):
        if (
            not isinstance(producer, Pad | Slice)
            or producer.x.shape[::3] != tensor.shape[::3]
            or not is_static(producer.x.shape)
            or producer.unknown_shape_inputs
        ):
            break
        if type(producer) is Pad and producer.x.size:
            _, rows, columns, _ = producer.pads
            top, bottom, left, right = (
                a + b for a, b in zip(border, (*rows, *columns), strict=False)
            )
            border = Border(top, bottom, left, right)
        elif not (isinstance(producer, Slice) and _crops_only_unread_pixels(producer, border)):
            break
        tensor = producer.x
    return _Padded(tensor, border)


def _crops_only_unread_pixels(op: Slice, border: Border) -> bool:
    """Whether the slice only crops trailing pixels that no zero padding would then stand for."""
    ends = zip(op.x.shape[1:3], op.output.shape[1:3], (border.bottom, border.right), strict=True)
    from_corner = op.begin.value is not None and not op.begin.value.any()
    return from_corner and all(old == new or not zeros for old, new, zeros in ends)


@lowers(
    FilterGradient, layouts=Layouts.BORDERED, input_layout=lambda op, *_: Layout(border=op.border)
)
def filter_gradient(op: FilterGradient, context: LoweringContext) -> list[Kernel]:
    image, gradient = map(context.view, op.node.operands)
    image, actions = _with_border(image, op.border)
    # The convolution's strides are the filter's dilations, and the other way round.
    rows, columns = op.convolution.window_axes
    depth, height, width, channels = op.convolution.output.static_shape
    sums = View.scratch(DType.FLOAT32, (height, width, depth, channels))
    image_stride, row_stride, column_stride, _ = map(require_static, image.strides)
    taps = [height, width, depth]
    steps = [row_stride * rows.stride, column_stride * columns.stride, 1]
    if depth == 1 or steps[1] == depth:
        taps, steps = [height, width * depth], [steps[0], steps[1] // depth]
    pixel_steps = [image_stride, row_stride * rows.dilation, column_stride * columns.dilation]
    # In a depthwise layer each output channel reads its own input channel.
    channel_step = 0 if depth == image.shape[3] else 1
    patches = image.restrided(
        [*gradient.shape[:3], *taps, channels], [*pixel_steps, *steps, channel_step]
    )
    result = sums.transposed([2, 0, 1, 3]).transposed(op.order)
    return [
        *actions,
        Copy.filling(sums, 0),
        ConvFilterGradient.of(context.target, patches, gradient, sums.reshaped([*taps, channels])),
        Copy.of(result, context.view(op.output)),
    ]


def _with_border(image: View, border: Border) -> tuple[View, list[Kernel]]:
    """Returns a view of the zero-padded image, and a copy if its buffer lacks that border."""
    batch, height, width, depth = image.shape
    shape = (batch, height + border.top + border.bottom, width + border.left + border.right, depth)
    if image.border.covers(border):
        corner = image.offset_of([0, -border.top, -border.left])
        return image.restrided(shape, image.strides, corner), []
    padded = View.scratch(image.dtype, shape)
    inside = padded.sliced(1, border.top, height).sliced(2, border.left, width)
    return padded, [Copy.filling(padded, 0), Copy.of(image, inside)]
