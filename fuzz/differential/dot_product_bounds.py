"""Bounds the error of dot products: weighted layers, matrix products, softmaxes and norms."""

from collections.abc import Callable, Sequence
from math import prod, sqrt

import numpy as np

from fuzz.differential.bounded_value import BoundedValue
from roundel.ir import Array
from roundel.ir.encodings import GGML_BLOCK
from roundel.ops import Operator
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import BatchMatMul, FullyConnected
from roundel.ops.nn.weighted import Arithmetic, WeightedSum
from roundel.ops.numerics.hybrid import quantize_rows

#: A few roundings of float32, relative to the magnitude at which they happen.
ROUNDING = 2.0**-21
#: Winograd's transforms round at many times the size of their inputs.
_WINOGRAD_ROUNDING = 8 * ROUNDING


def _relative_sum_error(terms: int) -> float:
    """Returns a dot product's relative error, which grows as the square root of its length."""
    return ROUNDING * (1 + sqrt(terms) / 4)


def _bilinear(
    sums: Callable[[Array, Array], Array], a: BoundedValue, b: BoundedValue, terms: int
) -> Array:
    if a.value.dtype.kind != "f":
        return np.asarray(
            sums(a.is_undetermined + 0.0, np.ones(b.value.shape)) + b.bound.max(initial=0)
        )
    bound = sums(a.bound + _relative_sum_error(terms) * a.size, b.size + b.bound)
    if not b.is_exact:
        bound = bound + sums(a.size, b.bound)
    # An infinity takes the sign of what it meets, and attention does not read what a mask hides.
    for order, (x, other) in ((1, (a, b)), (-1, (b, a))):
        if not other.is_exact and not np.isfinite(x.value).all():
            masks = ~np.isfinite(x.value) + 0.0, (other.size <= other.bound) + 0.0
            bound = np.where(sums(*masks[::order]), np.inf, bound)
    return bound


def _as_quantized(x: BoundedValue, axes: int, *, asymmetric: bool) -> BoundedValue:
    """Quantizes a hybrid layer's input. An element near a rounding boundary may go either way."""
    shape = x.value.shape
    flat = *shape[: len(shape) - axes], prod(shape[len(shape) - axes :])
    rows, bound = x.value.reshape(flat), x.bound.reshape(flat)
    quantized, scales = quantize_rows(rows, asymmetric=asymmetric)
    if not x.is_exact:
        # The scale follows the row's extremes, and moves no element by more than they move.
        drift = 2 * bound.max(-1, keepdims=True) + 256 * ROUNDING * scales
        is_near_edge = scales / 2 - np.abs(rows - quantized * scales) <= bound + drift
        is_extreme = (quantized == quantized.min(-1, keepdims=True)) | (
            quantized == quantized.max(-1, keepdims=True)
        )
        bound = drift + (is_near_edge | (is_extreme & asymmetric)) * (scales + bound + drift)
    # No rule says which quantized value NaN or an infinity has.
    bound = np.where(np.isfinite(rows).all(-1, keepdims=True), bound, np.inf)
    return BoundedValue((quantized * scales).reshape(shape), bound.reshape(shape))


def of_layer(op: WeightedSum, arguments: Sequence[BoundedValue | None]) -> Array:
    known = {tensor: x for tensor, x in zip(op.node.inputs, arguments, strict=True) if x}
    source, stored, offsets = op.operands
    x, plain = known[source], op.plain_weights(known[stored].value).astype(np.float64)
    if op.name == "FULLY_CONNECTED":
        x = BoundedValue(
            *(part.reshape(*op.output.static_shape[:-1], plain.shape[1]) for part in x)
        )
    if isinstance(op, FullyConnected) and op.has_blocks:
        blocks = BoundedValue(*(part.reshape(-1, GGML_BLOCK) for part in x))
        quantized = _as_quantized(blocks, 1, asymmetric=False)
        x = BoundedValue(*(part.reshape(x.value.shape) for part in quantized))
    if op.arithmetic is Arithmetic.HYBRID:
        x = _as_quantized(x, op.hybrid_axes, asymmetric=op.quantizes_asymmetrically)
        plain = plain * op.along_channels(stored.scales)
    weights = BoundedValue(plain, known[stored].bound)
    terms = plain.size // max(plain.shape[op.channel_axis], 1)
    bound = _bilinear(op.sums, x, weights, terms)
    if op.name == "CONV_2D" and op.arithmetic is Arithmetic.FLOAT and plain.shape[1:3] == (3, 3):
        # In Winograd convolution, each pixel of a tile takes part in every other's rounding.
        sizes = op.sums(x.size, weights.size).max(axis=(0, 1, 2), initial=0)
        bound = bound + _WINOGRAD_ROUNDING * sizes
    if offsets:
        bias = known[offsets]
        rounding = _relative_sum_error(terms) * bias.size if x.value.dtype.kind == "f" else 0
        bound = bound + (bias.bound + rounding).reshape(-1)
    return bound


def of_product(op: BatchMatMul, a: BoundedValue, b: BoundedValue) -> Array:
    a, b = (
        BoundedValue(*(part.swapaxes(-1, -2) for part in x)) if flips else x
        for x, flips in zip((a, b), op.transposed, strict=True)
    )
    if op.arithmetic is Arithmetic.HYBRID:
        a = _as_quantized(a, 1, asymmetric=op.quantizes_asymmetrically)
        b = BoundedValue(b.size * op.rhs.scales.max(), b.bound)
    return _bilinear(np.matmul, a, b, a.value.shape[-1])


def of_softmax(op: Operator, operands: Sequence[BoundedValue], result: BoundedValue) -> Array:
    (x,), beta = operands, getattr(op, "beta", 1.0)
    worst = (x.bound + ROUNDING * x.size).max(-1, keepdims=True, initial=0)
    in_exponent = 2 * beta * worst + ROUNDING * (8 + x.value.shape[-1] / 8)
    if op.name == "LOG_SOFTMAX":
        return np.asarray(in_exponent + ROUNDING * result.size)
    return np.asarray(np.where(in_exponent < 1, result.size * np.expm1(in_exponent), np.inf))


def of_norm(op: Operator, operands: Sequence[BoundedValue], _: BoundedValue) -> Array:
    x, *parameters = operands
    if not all(parameter.is_exact for parameter in parameters):
        return np.array(np.inf)
    axes: tuple[int, ...] = (-1,)
    values, bound = x.value.astype(np.float64), x.bound + ROUNDING * x.size
    gamma, beta = [*(parameter.size for parameter in parameters), np.ones(()), np.ones(())][:2]
    if isinstance(op, InstanceNorm):
        axes, gamma, beta = op.normalized_axes, op.by_channel(gamma), op.by_channel(beta)
        mean = values.mean(axes, keepdims=True) if values.size else 0
        values, bound = values - mean, bound + 2 * _max_over(bound, axes)
    count = prod(values.shape[axis] for axis in axes)
    squares = np.square(values).sum(axes, keepdims=True)
    if op.name == "L2_NORMALIZATION":
        norm, drift = np.maximum(np.sqrt(squares), 1e-6), sqrt(count) * _max_over(bound, axes)
    else:
        norm, drift = np.sqrt(squares / count + vars(op)["epsilon"]), _max_over(bound, axes)
    drift = drift + ROUNDING * (8 + count / 8) * norm
    moved = gamma * (bound + np.abs(values) * drift / norm) / (norm - drift)
    if isinstance(op, InstanceNorm):
        moved = moved + ROUNDING * beta
    # NaN and infinity leave nothing to rounding.
    return np.where(
        np.isfinite(norm), np.where(drift < norm, moved, np.inf), _max_over(bound, axes)
    )


def _max_over(bound: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(bound.max(axes, keepdims=True, initial=0))
