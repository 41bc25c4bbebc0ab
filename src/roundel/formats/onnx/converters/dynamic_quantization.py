"""Converts what `quantize_dynamic` writes: DynamicQuantizeLinear, MatMulInteger and ConvInteger.

With constant weights the products are integer operators. Otherwise they are float ones, in parts
that are short enough to be exact.
"""

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import reduce_axes, scalar
from roundel.formats.onnx.converters.convolution import convolution
from roundel.formats.onnx.converters.matrices import matmul
from roundel.formats.onnx.converters.quantization import minus_zero_point, on_axis
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.formats.onnx.windows import window_of
from roundel.ir import DType
from roundel.ir.dims import product
from roundel.ops.composite.padding import pad_by, strided_slice
from roundel.ops.composite.windows import as_image, equals_same_padding
from roundel.ops.core.checks import expect_equal, expect_rank
from roundel.ops.core.shapes import Padding
from roundel.ops.core.value import Value, where
from roundel.ops.nn.integer_products import EXACT_TERMS, sum_in_exact_parts


def quantize_to_range(x: Value) -> list[Value]:
    """Returns x in uint8, with the one scale and zero point that cover its range and zero."""
    least = reduce_axes("REDUCE_MIN", x, range(x.rank)).minimum(0)
    extent = reduce_axes("REDUCE_MAX", x, range(x.rank)).maximum(0) - least
    scale = where(extent.equal(0), 1, extent / 255)
    zero = (-least / scale).apply("ROUND").clip(0, 255)
    # The cast saturates.
    return [
        ((x / scale).apply("ROUND") + zero).astype(DType.UINT8),
        scale,
        zero.astype(DType.UINT8),
    ]


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode, x: Value) -> list[Value]:
    return quantize_to_range(x)


def _has_integer_kernel(weights: Value, x_zero: Value | None, zeros: Value | None) -> bool:
    is_constant = weights.array is not None and (zeros is None or zeros.array is not None)
    return is_constant and weights.size != 0 and (x_zero is None or x_zero.size == 1)


def _zero_points(
    x: Value, weights: Value, x_zero: Value | None, zeros: Value | None
) -> tuple[Value, Value]:
    return scalar(x_zero or x.coerce(0)), (zeros or weights.coerce(0)).ravel()


def integer_dense(x: Value, weights: Value, x_zero: Value | None, zeros: Value | None) -> Value:
    """(x - x_zero) @ (weights - zeros).T in int32, for constant weights."""
    zero_points = _zero_points(x, weights, x_zero, zeros)
    return x.apply("RoundelMatMulInteger", weights, *zero_points, dtype=DType.INT32)


@converts("MatMulInteger")
def integer_matmul(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    if b.rank == 2 and _has_integer_kernel(b, a_zero, b_zero):
        return integer_dense(a, b.transpose([1, 0]), a_zero, b_zero)
    left = minus_zero_point(on_axis(node, -2), a, a_zero)
    right = minus_zero_point(on_axis(node, -1), b, b_zero)
    axis = max(b.rank - 2, 0)
    expect_equal("the row length", a.tensor, a.shape[-1], b.tensor, b.shape[axis])

    def part(start: int, length: int) -> Value:
        piece = slice(start, start + length)
        return matmul(strided_slice(left, {a.rank - 1: piece}), strided_slice(right, {axis: piece}))

    return sum_in_exact_parts(static_dim(b.shape[axis]), EXACT_TERMS, part)


@converts("ConvInteger")
def integer_convolution(
    node: OnnxNode,
    x: Value,
    filters: Value,
    zero: Value | None = None,
    filter_zero: Value | None = None,
) -> Value:
    expect_rank(filters.tensor, x.rank)
    depth, taps = static_dim(filters.shape[1]), static_dim(product(filters.shape[2:]))
    expect_equal("the channel count", x.tensor, x.shape[1], filters.tensor, depth * node["group"])
    # A depthwise layer has too few terms to gain from a dot product.
    is_shallow = depth == 1 and taps <= EXACT_TERMS
    if x.rank in (3, 4) and not is_shallow and _has_integer_kernel(filters, zero, filter_zero):
        return _convolve_bytes(node, x, filters, *_zero_points(x, filters, zero, filter_zero))
    image = minus_zero_point(node, x, zero)
    weights = minus_zero_point(on_axis(node, 0), filters, filter_zero)
    step = EXACT_TERMS // taps
    if depth <= step:
        return convolution(node, image, weights).astype(DType.INT32)
    if not step or node["group"] != 1:
        raise UnsupportedError(f"with groups or windows of over {EXACT_TERMS} weights")

    def part(start: int, length: int) -> Value:
        piece = {1: slice(start, start + length)}
        return convolution(node, strided_slice(image, piece), strided_slice(weights, piece))

    return sum_in_exact_parts(depth, step, part)


def _convolve_bytes(node: OnnxNode, x: Value, filters: Value, zero: Value, zeros: Value) -> Value:
    x = x.reshape([x.shape[0], filters.shape[1] * node["group"], *x.shape[2:]])
    window = window_of(node, x, filters.static_shape[2:])
    is_same = equals_same_padding(window, x)
    rows, columns = window.planar
    sums = (
        (x if is_same else pad_by(x, window.pads(x), zero))
        .moveaxis(1, -1)
        .apply(
            "RoundelConvInteger",
            as_image(filters),
            zero,
            zeros,
            dtype=DType.INT32,
            padding=int(Padding.SAME if is_same else Padding.VALID),
            stride_h=rows.stride,
            stride_w=columns.stride,
            dilation_h_factor=rows.dilation,
            dilation_w_factor=columns.dilation,
        )
    )
    return sums.moveaxis(-1, 1)
