"""Defines the strict forms of reductions, pools, softmaxes and normalizations.

Each normalization rounds just as its decomposition for LiteRT does, so saving a model as `.tflite`
changes no bit of its results.
"""

import numpy as np

from roundel.ir import Array
from roundel.lang.interpreter import interpret
from roundel.lang.libm.exponential import log1p
from roundel.ops.core.strictness import TERMS_PER_ACCUMULATOR
from roundel.ops.math import reduction
from roundel.ops.nn import instance_norm, normalization, pooling, softmax
from roundel.ops.nn.normalization import real_values
from roundel.ops.nn.resize import ResizeBilinear
from roundel.ops.numerics.float_fallback import to_float32
from roundel.reference.strict.arithmetic import (
    exp,
    exp_of_negative,
    log,
    ordered_mean,
    ordered_sum,
    rsqrt,
)
from roundel.reference.strict.registry import defines


@defines(reduction.Sum, reduction.ReduceProd)
def _reduce(op: reduction.Reduction, x: Array, _: Array) -> Array:
    combine = np.add if isinstance(op, reduction.Sum) else np.multiply
    return ordered_sum(x, op.reduced_axes, combine).reshape(op.output.static_shape)


@defines(reduction.Mean)
def _mean(op: reduction.Mean, x: Array, _: Array) -> Array:
    return ordered_mean(x, op.reduced_axes).reshape(op.output.static_shape)


@defines(reduction.Cumsum)
def _cumsum(op: reduction.Cumsum, x: Array, _: Array) -> Array:
    direction = -1 if op.reverse else 1
    terms = np.moveaxis(x, op.resolved_axis, 0)[::direction]
    sums, earlier = np.empty_like(terms), np.zeros((1, *terms.shape[1:]), np.float32)
    for start in range(0, len(terms), TERMS_PER_ACCUMULATOR):
        block = slice(start, start + TERMS_PER_ACCUMULATOR)
        running = np.cumsum(np.concatenate([np.zeros_like(earlier), terms[block]]), axis=0)
        sums[block] = earlier + (running[:-1] if op.exclusive else running[1:])
        earlier = earlier + running[-1]
    return np.moveaxis(sums[::direction], 0, op.resolved_axis)


def _window_means(op: pooling.Pool, terms: Array) -> Array:
    """Each window is summed in row-major order. In a large one, each row is summed apart."""
    if not terms.size:
        return np.empty(op.output.static_shape, np.float32)
    by_rows = op.filter_height * op.filter_width > TERMS_PER_ACCUMULATOR
    sums = np.empty(op.output.static_shape, np.float32)
    for y, rows in enumerate(op.windows(1)):
        for x, columns in enumerate(op.windows(2)):
            window = terms[:, rows, columns]
            if by_rows:
                window = np.cumsum(window, axis=2)[:, :, -1]
            in_order = window.reshape(len(window), -1, window.shape[-1])
            sums[:, y, x] = np.cumsum(in_order, axis=1)[:, -1]
    return np.asarray(sums / op.counts(terms).astype(np.float32))


@defines(pooling.AveragePool2D)
def _average_pool(op: pooling.AveragePool2D, x: Array) -> Array:
    return op.activate(_window_means(op, x))


@defines(pooling.L2Pool2D)
def _l2_pool(op: pooling.L2Pool2D, x: Array) -> Array:
    return op.activate(np.sqrt(_window_means(op, x * x)))


@defines(ResizeBilinear)
def _resize_bilinear(op: ResizeBilinear, x: Array, _: Array) -> Array:
    """Rows are blended first, and then columns."""
    for axis, trailing in ((1, (1, 1)), (2, (1,))):
        inputs, weights = op.taps(axis)
        near, far = (
            np.take(x, inputs[n], axis) * weights[n].reshape(-1, *trailing) for n in (0, 1)
        )
        x = near + far
    return x


def _gaps(x: Array) -> Array:
    """Returns each element minus the maximum of its row."""
    return np.asarray(x - x.max(axis=-1, keepdims=True, initial=-np.inf))


@defines(softmax.Softmax)
def _softmax(op: softmax.Softmax, x: Array) -> Array:
    return ordered_softmax(x, op.beta)


def ordered_softmax(x: Array, beta: float = 1.0) -> Array:
    weights = exp_of_negative(_gaps(x) * np.float32(beta))
    return np.asarray(weights * (1 / ordered_sum(weights, [x.ndim - 1])))


@defines(softmax.LogSoftmax)
def _log_softmax(_: softmax.LogSoftmax, x: Array) -> Array:
    """The greatest element's weight of 1 is kept out of the sum, so that small weights count."""
    gaps, last = _gaps(x), [x.ndim - 1]
    ties = ordered_sum((gaps == 0).astype(np.float32), last)
    others = ordered_sum(np.where(gaps == 0, gaps, exp(gaps)), last)
    return np.asarray(gaps - interpret(log1p, others + (ties - 1)))


@defines(normalization.L2Normalization)
def _l2_normalization(op: normalization.L2Normalization, x: Array) -> Array:
    length = np.maximum(np.sqrt(ordered_sum(x * x, [x.ndim - 1])), op.min_norm)
    return op.activate(x * (1 / length))


@defines(normalization.RmsNorm)
def _rms_norm(op: normalization.RmsNorm, x: Array, gamma: Array) -> Array:
    factor = rsqrt(ordered_mean(x * x, [x.ndim - 1]) + to_float32(op.epsilon))
    return np.asarray(x * factor * real_values(gamma, op.gamma))


@defines(normalization.LocalResponseNormalization)
def _local_response(op: normalization.LocalResponseNormalization, x: Array) -> Array:
    if not (x.size and op.beta):
        return x
    squares = np.pad(x * x, [*[(0, 0)] * (x.ndim - 1), (op.reach, op.reach)])
    windows = np.lib.stride_tricks.sliding_window_view(squares, 2 * op.reach + 1, axis=-1)
    base = ordered_sum(windows, [x.ndim])[..., 0] * op.weight + to_float32(op.bias)
    return np.asarray(
        x * (rsqrt(base) if op.beta == 0.5 else exp(log(base) * -to_float32(op.beta)))
    )


def _moments(op: instance_norm.Standardization, x: Array) -> tuple[Array, Array]:
    mean = ordered_mean(x, op.normalized_axes)
    return mean, ordered_mean(np.square(x - mean), op.normalized_axes)


@defines(instance_norm.InstanceNorm)
def _instance_norm(op: instance_norm.InstanceNorm, x: Array, gamma: Array, beta: Array) -> Array:
    mean, variance = _moments(op, x)
    return op.activate(op.standardized(x - mean, variance, gamma, beta))


@defines(instance_norm.FusedBatchNorm)
def _batch_norm(
    op: instance_norm.FusedBatchNorm, x: Array, gamma: Array, beta: Array, *given: Array
) -> list[Array]:
    mean, variance = _moments(op, x) if op.is_training else map(op.by_channel, given)
    return op.with_statistics(op.standardized(x - mean, variance, gamma, beta), mean, variance)
