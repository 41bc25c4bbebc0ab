"""The slack of operators that sum products: layers, matrix products, softmaxes and norms."""

from collections.abc import Callable, Sequence
from math import prod, sqrt

import numpy as np

from fuzz.differential.estimate import Estimate
from roundel.ir import Array
from roundel.ops import Operator
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.weighted import Arithmetic, WeightedSum
from roundel.ops.numerics.hybrid import quantize_rows

#: A few roundings of float32, as a share of the magnitude at which they happen.
ROUNDING = 2.0**-21
#: Winograd's transforms round at many times the size of their inputs.
_WINOGRAD_ROUNDING = 8 * ROUNDING


def _summing(terms: int) -> float:
    """The errors in a sum of products have random signs, so they grow as a root."""
    return ROUNDING * (1 + sqrt(terms) / 4)


def _bilinear(sums: Callable[[Array, Array], Array], a: Estimate, b: Estimate, terms: int) -> Array:
    if a.value.dtype.kind != "f":
        return np.asarray(sums(a.is_open + 0.0, np.ones(b.value.shape)) + b.slack.max(initial=0))
    slack = sums(a.slack + _summing(terms) * a.size, b.size + b.slack)
    if not b.is_exact:
        slack = slack + sums(a.size, b.slack)
    # An infinity takes the sign of what it meets, and attention does not read what a mask hides.
    for order, (x, other) in ((1, (a, b)), (-1, (b, a))):
        if not other.is_exact and not np.isfinite(x.value).all():
            masks = ~np.isfinite(x.value) + 0.0, (other.size <= other.slack) + 0.0
            slack = np.where(sums(*masks[::order]), np.inf, slack)
    return slack


def _as_quantized(x: Estimate, axes: int, *, asymmetric: bool) -> Estimate:
    """The input of a hybrid layer. An element near the edge of a step may land on either side."""
    shape = x.value.shape
    flat = *shape[: len(shape) - axes], prod(shape[len(shape) - axes :])
    rows, slack = x.value.reshape(flat), x.slack.reshape(flat)
    steps, scales = quantize_rows(rows, asymmetric=asymmetric)
    if not x.is_exact:
        # The scale follows the row's extremes, and moves no element by more than they move.
        drift = 2 * slack.max(-1, keepdims=True) + 256 * ROUNDING * scales
        is_near_edge = scales / 2 - np.abs(rows - steps * scales) <= slack + drift
        is_extreme = (steps == steps.min(-1, keepdims=True)) | (
            steps == steps.max(-1, keepdims=True)
        )
        slack = drift + (is_near_edge | (is_extreme & asymmetric)) * (scales + slack + drift)
    # No rule says which step NaN or an infinity has.
    slack = np.where(np.isfinite(rows).all(-1, keepdims=True), slack, np.inf)
    return Estimate((steps * scales).reshape(shape), slack.reshape(shape))


def of_layer(op: WeightedSum, given: Sequence[Estimate | None]) -> Array:
    known = {tensor: x for tensor, x in zip(op.node.inputs, given, strict=True) if x}
    source, stored, offsets = op.operands
    x, plain = known[source], op.plain_weights(known[stored].value).astype(np.float64)
    if op.name == "FULLY_CONNECTED":
        x = Estimate(*(part.reshape(*op.output.static_shape[:-1], plain.shape[1]) for part in x))
    if op.arithmetic is Arithmetic.HYBRID:
        x = _as_quantized(x, op.hybrid_axes, asymmetric=op.quantizes_asymmetrically)
        plain = plain * op.along_channels(stored.scales)
    weights = Estimate(plain, known[stored].slack)
    terms = plain.size // max(plain.shape[op.channel_axis], 1)
    slack = _bilinear(op.sums, x, weights, terms)
    if op.name == "CONV_2D" and op.arithmetic is Arithmetic.FLOAT and plain.shape[1:3] == (3, 3):
        # There each pixel of a tile takes part in every other's rounding.
        sizes = op.sums(x.size, weights.size).max(axis=(0, 1, 2), initial=0)
        slack = slack + _WINOGRAD_ROUNDING * sizes
    if offsets:
        bias = known[offsets]
        rounding = _summing(terms) * bias.size if x.value.dtype.kind == "f" else 0
        slack = slack + (bias.slack + rounding).reshape(-1)
    return slack


def of_product(op: BatchMatMul, a: Estimate, b: Estimate) -> Array:
    a, b = (
        Estimate(*(part.swapaxes(-1, -2) for part in x)) if flips else x
        for x, flips in zip((a, b), op.transposed, strict=True)
    )
    if op.arithmetic is Arithmetic.HYBRID:
        a = _as_quantized(a, 1, asymmetric=op.quantizes_asymmetrically)
        b = Estimate(b.size * op.rhs.scales.max(), b.slack)
    return _bilinear(np.matmul, a, b, a.value.shape[-1])


def of_softmax(op: Operator, operands: Sequence[Estimate], result: Estimate) -> Array:
    (x,), beta = operands, getattr(op, "beta", 1.0)
    worst = (x.slack + ROUNDING * x.size).max(-1, keepdims=True, initial=0)
    in_exponent = 2 * beta * worst + ROUNDING * (8 + x.value.shape[-1] / 8)
    if op.name == "LOG_SOFTMAX":
        return np.asarray(in_exponent + ROUNDING * result.size)
    return np.asarray(np.where(in_exponent < 1, result.size * np.expm1(in_exponent), np.inf))


def of_norm(op: Operator, operands: Sequence[Estimate], _: Estimate) -> Array:
    x, *parameters = operands
    if not all(parameter.is_exact for parameter in parameters):
        return np.array(np.inf)
    axes: tuple[int, ...] = (-1,)
    values, slack = x.value.astype(np.float64), x.slack + ROUNDING * x.size
    gamma, beta = [*(parameter.size for parameter in parameters), np.ones(()), np.ones(())][:2]
    if isinstance(op, InstanceNorm):
        axes, gamma, beta = op.normalized_axes, op.by_channel(gamma), op.by_channel(beta)
        mean = values.mean(axes, keepdims=True) if values.size else 0
        values, slack = values - mean, slack + 2 * _most(slack, axes)
    count = prod(values.shape[axis] for axis in axes)
    squares = np.square(values).sum(axes, keepdims=True)
    if op.name == "L2_NORMALIZATION":
        length, drift = np.maximum(np.sqrt(squares), 1e-6), sqrt(count) * _most(slack, axes)
    else:
        length, drift = np.sqrt(squares / count + vars(op)["epsilon"]), _most(slack, axes)
    drift = drift + ROUNDING * (8 + count / 8) * length
    moved = gamma * (slack + np.abs(values) * drift / length) / (length - drift)
    moved = moved + ROUNDING * beta * isinstance(op, InstanceNorm)
    # NaN and infinity leave nothing to rounding.
    return np.where(
        np.isfinite(length), np.where(drift < length, moved, np.inf), _most(slack, axes)
    )


def _most(slack: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(slack.max(axes, keepdims=True, initial=0))
