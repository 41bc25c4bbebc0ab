"""Defines the strict forms of convolutions and matrix multiplications.

Each output starts from its bias and takes its products one by one, in the order of the filter's
rows, columns and channels. Vector kernels keep that order, since their lanes are outputs.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from roundel.ir import Array
from roundel.ops.nn.bcq import BcqFullyConnected
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected, MatrixProduct
from roundel.ops.nn.transpose_conv import TransposeConv, TransposedConvolution
from roundel.ops.nn.weighted import Arithmetic, WeightedSum
from roundel.ops.numerics.hybrid import quantize_rows
from roundel.reference.strict.arithmetic import ordered_matmul
from roundel.reference.strict.registry import defines


def scale_hybrid(sums: Array, input_scales: Array, weight_scales: Array) -> Array:
    """Dequantizes the exact integer accumulators of a hybrid layer."""
    return np.asarray(sums.astype(np.float32) * (input_scales * weight_scales))


def _layer(
    op: WeightedSum,
    x: Array,
    weights: Array,
    bias: Array | None,
    float_sums: Callable[[Array, Array], Array],
) -> Array:
    """Evaluates a float or hybrid layer. `float_sums` takes the plain weights and the bias."""
    weights = op.plain_weights(weights)
    start = np.zeros(1, np.float32) if bias is None else bias.reshape(-1).astype(np.float32)
    if op.arithmetic is Arithmetic.FLOAT:
        return op.activate(float_sums(weights, start))
    leading = x.shape[: x.ndim - op.hybrid_axes]
    rows = x.reshape(*leading, prod(x.shape[len(leading) :]))
    quantized, scales = quantize_rows(rows, asymmetric=op.quantizes_asymmetrically)
    sums = op.sums(quantized.reshape(x.shape).astype(np.float64), weights.astype(np.float64))
    scales = scales.reshape(*leading, *[1] * op.hybrid_axes)
    return op.activate(scale_hybrid(sums, scales, op.operands[1].scales) + start)


@defines(FullyConnected)
def _fully_connected(op: FullyConnected, x: Array, weights: Array, bias: Array | None) -> Array:
    if op.has_blocks:
        return op.evaluate(x, weights, bias)
    rows = x.reshape(prod(op.output.static_shape[:-1]), weights.shape[1])
    result = _layer(op, rows, weights, bias, lambda w, start: ordered_matmul(rows, w.T, start))
    return result.reshape(op.output.static_shape)


@defines(MatrixProduct)
def _matrix_product(op: MatrixProduct, lhs: Array, rhs: Array) -> Array:
    a, b = (x.mT if flip else x for x, flip in zip((lhs, rhs), op.transposed, strict=True))
    if op.arithmetic is Arithmetic.FLOAT:
        return ordered_matmul(a, b)
    quantized, scales = quantize_rows(a, asymmetric=op.quantizes_asymmetrically)
    return scale_hybrid(quantized.astype(np.float64) @ b, scales, op.rhs.scales)


@defines(Conv2D)
def _convolution(op: Conv2D, x: Array, weights: Array, bias: Array | None) -> Array:
    def float_sums(weights: Array, start: Array) -> Array:
        channels, *_, depth = weights.shape
        groups = x.shape[3] // depth
        filters = weights.reshape(groups, -1, *weights.shape[1:])
        sums = np.broadcast_to(start, channels).reshape(groups, 1, -1)
        for row, column, pixels in op.taps(x):
            grouped = pixels.reshape(-1, groups, depth).transpose(1, 0, 2)
            sums = ordered_matmul(grouped, filters[:, :, row, column].mT, sums)
        return sums.transpose(1, 0, 2).reshape(op.output.static_shape)

    return _layer(op, x, weights, bias, float_sums)


@defines(DepthwiseConv2D)
def _depthwise(op: DepthwiseConv2D, x: Array, weights: Array, bias: Array | None) -> Array:
    def float_sums(weights: Array, sums: Array) -> Array:
        repeated = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
        for row, column, pixels in op.taps(repeated):
            sums = sums + pixels * weights[0, row, column]
        return sums

    return _layer(op, x, weights, bias, float_sums)


@defines(TransposedConvolution)
def _transposed(op: TransposedConvolution, x: Array, weights: Array, bias: Array | None) -> Array:
    """Each tap's products are summed apart. The taps are then overlaid, and the bias comes last."""
    return _layer(op, x, weights, bias, lambda w, start: op.sums(x, w, ordered_matmul) + start)


@defines(TransposeConv)
def _transpose_conv(
    op: TransposeConv, _: Array, weights: Array, x: Array, bias: Array | None
) -> Array:
    return _transposed(op, x, weights, bias)


@defines(BcqFullyConnected)
def _binary_coded(
    op: BcqFullyConnected, x: Array, scales: Array, binary: Array, bias: Array | None, _: Array
) -> Array:
    start = None if bias is None else bias.reshape(-1, 1)
    return op.activate(ordered_matmul(op.matrix.decode(scales, binary), x + (x - x), start))
