"""Lowers convolutions and matrix products to the portable GEMM and depthwise kernels.

These are the default rules. Winograd, sparse, GGML and device kernels are candidates in files of
their own, which share the helpers here.
"""

from dataclasses import replace

from roundel.ir import DType
from roundel.ir.dims import product
from roundel.kernels.conv.depthwise import depthwise
from roundel.kernels.copy import Copy
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.hybrid import hybrid_matmul
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window, border_for
from roundel.kernels.kernel import Kernel
from roundel.kernels.layout import Layout
from roundel.kernels.lowering.nn.layer_operands import LayerOperands
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.view import Border, View, require_static
from roundel.lang import U8
from roundel.lang.targets import Target
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.ops.nn.convolution import Conv2D, Convolution, DepthwiseConv2D
from roundel.ops.nn.matmul import BatchMatMul, BatchMatMulV2, FullyConnected, MatMul, MatrixProduct
from roundel.ops.nn.weighted import Arithmetic, Weighted

_BYTES = DType.INT8, DType.UINT8


def total_padding(op: Convolution, fused: Border) -> Border:
    """Returns the operator's own padding plus that of a PAD fused before it."""
    _, height, width, _ = op.x.shape
    unpadded = height - fused.top - fused.bottom, width - fused.left - fused.right
    return border_for(unpadded, op.window_axes, op.padding, fused._replace(fill=op.x.zero_point))


def _layout_for_dot(op: Weighted, target: Target, _: Border) -> Layout:
    return Layout(stored_unsigned=op.x.dtype is DType.INT8 and target.isa.dot_input == U8)


def layout_for_window(op: Convolution, target: Target, fused: Border) -> Layout:
    """Asks for the padding to be stored as a border around the input, where that saves a copy."""
    padding = total_padding(op, fused)
    # Inputs that are widened, sign-flipped or quantized first are padded during that copy.
    by_dot = target.isa.dot_input and op.weights.dtype in _BYTES
    widened = op.x.dtype in _BYTES and target.isa.has_int16_dot and not by_dot
    sign_flipped = op.x.dtype is DType.UINT8 and target.isa.has_lane_multiply
    copied = widened or sign_flipped or op.arithmetic is Arithmetic.HYBRID
    return _layout_for_dot(op, target, fused)._replace(
        border=Border() if copied or padding.is_empty else padding
    )


def window_of(op: Convolution, context: LoweringContext, image: View) -> Window:
    for dim in (op.x.shape[3], *op.weights.shape):
        require_static(dim)
    fused = context.padding._replace(fill=op.x.zero_point)
    return Window.over(image, op.output.shape[1:3], op.window_axes, op.padding, fused)


_WINDOWED = {
    "layouts": Layouts.BORDERED,
    "fuses_padding": always,
    "takes_slices": lambda op: op.arithmetic is not Arithmetic.HYBRID,
    "input_layout": layout_for_window,
}


def conv_operands(op: Conv2D | DepthwiseConv2D, context: LoweringContext) -> LayerOperands:
    """Returns a convolution's operands, with its filters as [output, row, column, input]."""
    x = context.view(op.x)
    if isinstance(op, DepthwiseConv2D):
        return LayerOperands.of(op, context, x, lambda weights: weights.transposed([3, 1, 2, 0]))
    # A hybrid layer's padding must hold the zero point, which differs from image to image.
    has_one_fill = op.x.shape[0] == 1 or total_padding(op, context.padding).is_empty
    return LayerOperands.of(
        op, context, x, lambda weights: weights, may_keep_zero_points=has_one_fill
    )


def input_rows(op: FullyConnected, context: LoweringContext) -> View:
    """Returns the input as the matrix [row, depth]."""
    return context.view(op.x).reshaped([product(op.output.shape[:-1]), op.weights.shape[1]])


def fully_connected_operands(op: FullyConnected, context: LoweringContext) -> LayerOperands:
    return LayerOperands.of(
        op, context, input_rows(op, context), as_filters, may_keep_zero_points=True
    )


def _as_gemm(op: Convolution, context: LoweringContext, layer: LayerOperands) -> list[Kernel]:
    window = replace(window_of(op, context, layer.x), fill=layer.zero_points)
    return [*layer.setup, *conv_gemm(context.target, window, layer.gemm, layer.epilogue)]


@lowers(Conv2D, fuses_epilogue=always, **_WINDOWED)
def convolution(op: Conv2D, context: LoweringContext) -> list[Kernel]:
    return _as_gemm(op, context, conv_operands(op, context))


def _has_lanes_in_order(op: DepthwiseConv2D) -> bool:
    """`DepthwiseDot` permutes its channels, so other layers cannot fuse an arbitrary epilogue."""
    return op.x.dtype is DType.FLOAT32


@lowers(DepthwiseConv2D, fuses_epilogue=_has_lanes_in_order, fuses_lookup=True, **_WINDOWED)
def depthwise_convolution(op: DepthwiseConv2D, context: LoweringContext) -> list[Kernel]:
    layer = conv_operands(op, context)
    image, setup = layer.x, list(layer.setup)
    if image.shape[3] == 1:
        return _as_gemm(op, context, layer)
    copies = require_static(op.channels) // require_static(image.shape[3])
    if copies > 1:
        # Repeating each input channel reduces a depth multiplier to 1.
        repeated = View.scratch(image.dtype, (*image.shape, copies))
        setup.append(Copy.of(image.expanded(4), repeated))
        image = repeated.reshaped((*image.shape[:3], op.channels))
    window = window_of(op, context, image)
    return [*setup, depthwise(context.target, window, layer.gemm, layer.epilogue)]


@lowers(
    FullyConnected, layouts=Layouts.UNSIGNED, fuses_epilogue=always, input_layout=_layout_for_dot
)
def fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    layer = fully_connected_operands(op, context)
    return [*layer.setup, *matmul(context.target, layer.x, layer.gemm, layer.epilogue)]


def product_operands(op: MatrixProduct, context: LoweringContext) -> tuple[View, View]:
    """Returns a product's operands as [*batch, rows, depth] and [*batch, columns, depth]."""

    def matrices(view: View, transposed: bool) -> View:
        view = view.broadcast((*op.output.shape[:-2], *view.shape[-2:]))
        return view.adjoint() if transposed else view

    x = matrices(context.view(op.lhs), op.transposed[0])
    return x, matrices(context.view(op.rhs), not op.transposed[1])


@lowers(BatchMatMul, BatchMatMulV2, MatMul, layouts=Layouts.UNSIGNED, fuses_epilogue=always)
def batch_matmul(op: MatrixProduct, context: LoweringContext) -> list[Kernel]:
    x, weights = product_operands(op, context)
    if op.arithmetic is Arithmetic.HYBRID:
        asymmetric = op.quantizes_asymmetrically
        return hybrid_matmul(
            context.target, x, weights, op.rhs.scales, context.epilogue, asymmetric=asymmetric
        )
    operands = GemmOperands(as_filters(weights))
    if op.arithmetic is not Arithmetic.FLOAT:
        operands = replace(
            operands,
            input_zero_point=op.lhs.zero_point,
            weight_zero_point=op.rhs.zero_point,
            input_limits=op.lhs.dtype.limits,
            wide=op.arithmetic is Arithmetic.WIDE,
        )
    if op.output.dtype in QUANTIZED_TYPES:
        operands = replace(
            operands,
            bounds=op.output.dtype.limits,
            multiplier=op.multiplier(),
            output_zero_point=op.output.zero_point,
            output_type=op.output.dtype,
        )
    return matmul(context.target, x, operands, context.epilogue)
