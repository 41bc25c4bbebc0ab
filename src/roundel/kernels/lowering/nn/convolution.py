"""Convolutions and matrix products as contractions."""

from collections.abc import Sequence
from dataclasses import replace

from roundel.ir import DType
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.control import Action
from roundel.kernels.conv.depthwise import depthwise
from roundel.kernels.conv.sparse import sparse
from roundel.kernels.conv.winograd import tile_side, whole_tiles, winograd
from roundel.kernels.copy import Copy
from roundel.kernels.cortex_m import selection as cortex
from roundel.kernels.expression import RESULT
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.hybrid import hybrid_matmul
from roundel.kernels.gemm.matmul import as_filters, as_window, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.layout import Layout
from roundel.kernels.low_bit.ggml_matmul import ggml_matmul
from roundel.kernels.lowering.nn.layer_operands import Layer, plain_bias
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.view import Border, View, require_static
from roundel.lang import U8
from roundel.lang.targets import Target
from roundel.ops.core.checks import QUANTIZED_TYPES
from roundel.ops.nn.convolution import Conv2D, Convolution, DepthwiseConv2D
from roundel.ops.nn.matmul import BatchMatMul, BatchMatMulV2, FullyConnected, MatMul, MatrixProduct
from roundel.ops.nn.weighted import Arithmetic, Weighted

_BYTES = DType.INT8, DType.UINT8


def _padding(op: Convolution, fused: Border) -> Border:
    sizes = map(require_static, op.x.shape[1:3])
    rows, columns = (s.margins(n, op.padding) for s, n in zip(op.window_axes, sizes, strict=True))
    margins = (own + more for own, more in zip((*rows, *columns), fused[:4], strict=True))
    top, bottom, left, right = margins
    return Border(top, bottom, left, right, op.x.zero_point)


def _for_dot(op: Weighted, target: Target, _: Border) -> Layout:
    return Layout(stored_unsigned=op.x.dtype is DType.INT8 and target.isa.dot_input == U8)


def _winograd_side(op: Convolution, target: Target) -> int | None:
    is_float = isinstance(op, Conv2D) and op.arithmetic is Arithmetic.FLOAT
    return tile_side(op, target) if is_float and not target.options.strict else None


def _for_window(op: Convolution, target: Target, fused: Border) -> Layout:
    padding = _padding(op, fused)
    if side := _winograd_side(op, target):
        padding = whole_tiles(padding, op.output.static_shape[1:3], side)
    # Inputs that are widened, flipped or quantized first are padded in the copy that that makes.
    by_dot = target.isa.dot_input and op.weights.dtype in _BYTES
    widened = op.x.dtype in _BYTES and target.isa.has_int16_dot and not by_dot
    flipped = op.x.dtype is DType.UINT8 and target.isa.has_lane_multiply
    copied = widened or flipped or op.arithmetic is Arithmetic.HYBRID
    return _for_dot(op, target, fused)._replace(
        border=Border() if copied or padding.is_empty else padding
    )


def _window(op: Convolution, context: LoweringContext, image: View) -> Window:
    for dim in (op.x.shape[3], *op.weights.shape):
        require_static(dim)
    return Window(image, op.output.shape[1:3], *op.window_axes, _padding(op, context.padding))


_WINDOWED = {
    "layouts": Layouts.BORDERED,
    "pads": always,
    "prefers": _for_window,
    "stands_alone": cortex.is_candidate,
}


def _contraction(op: Convolution, context: LoweringContext, layer: Layer) -> list[Kernel]:
    window = replace(_window(op, context, layer.x), fill=layer.zero_points)
    if cortex.is_candidate(op, context.target) and (
        tuned := cortex.convolution(context.target, window, layer.linear, context.view(op.output))
    ):
        return [tuned]
    return [*layer.first, *conv_gemm(context.target, window, layer.linear, layer.finish)]


@lowers(Conv2D, fuses=always, **_WINDOWED)
def convolution(op: Conv2D, context: LoweringContext) -> Sequence[Action]:
    # A hybrid layer's padding must hold the zero point, which differs from image to image.
    has_one_fill = op.x.shape[0] == 1 or _padding(op, context.padding).is_empty
    x = context.view(op.x)
    layer = Layer.of(op, context, x, lambda weights: weights, may_keep_zero_points=has_one_fill)
    if side := _winograd_side(op, context.target):
        return winograd(
            context.target, _window(op, context, layer.x), layer.linear, layer.finish, side
        )
    if context.target.options.strict:
        return _contraction(op, context, layer)
    skipping = sparse(context.target, _window(op, context, layer.x), layer.linear, layer.finish)
    return skipping or _contraction(op, context, layer)


def _has_lanes_in_order(op: DepthwiseConv2D) -> bool:
    return op.x.dtype is DType.FLOAT32


@lowers(DepthwiseConv2D, fuses=_has_lanes_in_order, **_WINDOWED)
def depthwise_convolution(op: DepthwiseConv2D, context: LoweringContext) -> list[Kernel]:
    layer = Layer.of(
        op, context, context.view(op.x), lambda weights: weights.transposed([3, 1, 2, 0])
    )
    image, linear, finish, first, _ = layer
    if image.shape[3] == 1:
        return _contraction(op, context, layer)
    if cortex.is_candidate(op, context.target) and (
        tuned := cortex.depthwise(
            context.target, _window(op, context, image), linear, context.view(op.output)
        )
    ):
        return [tuned]
    copies = require_static(op.channels) // require_static(image.shape[3])
    if copies > 1:
        repeated = View.scratch(image.dtype, (*image.shape, copies))
        first = [*first, Copy.of(image.expanded(4), repeated)]
        image = repeated.reshaped((*image.shape[:3], op.channels))
    return [*first, depthwise(context.target, _window(op, context, image), linear, finish)]


@lowers(
    FullyConnected,
    layouts=Layouts.FLIPPED,
    fuses=always,
    stands_alone=cortex.is_candidate,
    prefers=_for_dot,
)
def fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    rows = context.view(op.x).reshaped([product(op.output.shape[:-1]), op.weights.shape[1]])
    if op.has_blocks:
        first: list[Kernel] = []
        bias = op.bias and plain_bias(op.bias, context, first).reshaped([op.channels])
        epilogue = context.finish(clamp(add(RESULT, bias) if bias else RESULT, *op.bounds))
        flat = epilogue.changed(lambda view: view.reshaped([rows.shape[0], op.channels]))
        return [*first, *ggml_matmul(context.target.isa, rows, op.weights, flat)]
    x, linear, finish, before, _ = Layer.of(
        op, context, rows, as_filters, may_keep_zero_points=True
    )
    if cortex.is_candidate(op, context.target):
        output = context.view(op.output).reshaped([x.shape[0], 1, op.channels])
        if tuned := cortex.convolution(context.target, as_window(x), linear, output):
            return [tuned]
    return [*before, *matmul(context.target, x, linear, finish)]


@lowers(BatchMatMul, BatchMatMulV2, MatMul, layouts=Layouts.FLIPPED, fuses=always)
def batch_matmul(op: MatrixProduct, context: LoweringContext) -> list[Kernel]:
    def matrices(view: View, transposed: bool) -> View:
        view = view.broadcast((*op.output.shape[:-2], *view.shape[-2:]))
        return view.adjoint() if transposed else view

    x = matrices(context.view(op.lhs), op.transposed[0])
    weights = matrices(context.view(op.rhs), not op.transposed[1])
    if op.arithmetic is Arithmetic.HYBRID:
        asymmetric = op.quantizes_asymmetrically
        return hybrid_matmul(
            context.target, x, weights, op.rhs.scales, context.finish, asymmetric=asymmetric
        )
    linear = GemmOperands(as_filters(weights))
    if op.arithmetic is not Arithmetic.FLOAT:
        linear = replace(
            linear,
            input_zero_point=op.lhs.zero_point,
            weight_zero_point=op.rhs.zero_point,
            input_limits=op.lhs.dtype.limits,
            wide=op.arithmetic is Arithmetic.WIDE,
        )
    if op.output.dtype in QUANTIZED_TYPES:
        linear = replace(
            linear,
            bounds=op.output.dtype.limits,
            multiplier=op.multiplier(),
            output_zero_point=op.output.zero_point,
            output_type=op.output.dtype,
        )
    return matmul(context.target, x, linear, context.finish)
