"""Implements the building blocks of strict arithmetic: ordered sums, matmuls and functions."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from roundel.ir import Array
from roundel.lang.interpreter import interpret
from roundel.lang.libm import exponential
from roundel.ops.core.strictness import ACCUMULATORS, TERMS_PER_ACCUMULATOR

exp = partial(interpret, exponential.exp)
exp_of_negative = partial(interpret, exponential.exp_of_negative)
log = partial(interpret, exponential.log)
logistic = partial(interpret, exponential.logistic)
tanh = partial(interpret, exponential.tanh)


def rsqrt(x: Array) -> Array:
    return np.asarray(np.float32(1) / np.sqrt(x))


def ordered_sum(x: Array, axes: Sequence[int], combine: np.ufunc = np.add) -> Array:
    """Reduces one axis at a time, from the last. The axes stay, with a dimension of 1."""
    for axis in sorted(axes, reverse=True):
        x = np.expand_dims(_reduce_first_axis(np.moveaxis(x, axis, 0), combine), axis)
    return x


def _reduce_first_axis(terms: Array, combine: np.ufunc) -> Array:
    """Sums round-robin into accumulators, adds those pairwise, then adds the tail one by one."""
    total = np.full(terms.shape[1:], combine.identity, np.float32)
    block = ACCUMULATORS * TERMS_PER_ACCUMULATOR
    for start in range(0, len(terms), block):
        part = terms[start : start + block]
        rounds = len(part) // ACCUMULATORS
        accumulators = np.full((ACCUMULATORS, *total.shape), combine.identity, np.float32)
        for dealt in part[: rounds * ACCUMULATORS].reshape(rounds, *accumulators.shape):
            accumulators = combine(accumulators, dealt)
        while len(accumulators) > 1:
            accumulators = combine(*np.split(accumulators, 2))
        subtotal = accumulators[0]
        for term in part[rounds * ACCUMULATORS :]:
            subtotal = combine(subtotal, term)
        total = combine(total, subtotal)
    return np.asarray(total)


def ordered_mean(x: Array, axes: Sequence[int]) -> Array:
    count = max(prod(x.shape[axis] for axis in axes), 1)
    return np.asarray(ordered_sum(x, axes) / np.float32(count))


def ordered_matmul(a: Array, b: Array, start: Array | None = None) -> Array:
    """Returns start + a @ b, where each output adds its products one by one, in order."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    sums = np.zeros(shape, np.float32)
    if start is not None:
        sums += start
    b = np.ascontiguousarray(b)
    for step in range(a.shape[-1]):
        sums += a[..., step, np.newaxis] * b[..., step, np.newaxis, :]
    return sums
