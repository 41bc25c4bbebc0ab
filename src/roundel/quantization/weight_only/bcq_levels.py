"""Fits the scales of binary codes by alternating least squares, and finds the nearest codes.

A row's levels are the sums of its scales, each with either sign. They are symmetric about zero, so
all work is done on magnitudes and on the positive half of the levels.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from roundel.ir import Array

#: For each count of bits: the step, in deviations, of the best even grid for a normal distribution.
_NORMAL_STEPS = (1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)
#: Refinement rounds by count of bits. Few planes converge quickly, and many have little to gain.
_ROUNDS = (1, 6, 8, 20, 8, 2, 2, 2)
#: Keeps a scale where it is when its plane repeats another, and least squares has no one answer.
_RIDGE = 1e-6


@cache
def _signs(bits: int) -> Array:
    """[code, plane] for the codes whose last plane is -1. The others are their complements."""
    return np.asarray((np.arange(1 << bits - 1)[:, np.newaxis] >> np.arange(bits) & 1) * 2.0 - 1)


def _solve_ridge(gram: Array, right_side: Array, scales: Array) -> Array:
    """Solves each row's normal equations, with a ridge term towards its current scales."""
    ridge = _RIDGE * gram[:, 0, :1] + np.finfo(np.float32).tiny
    regularized = gram + ridge[..., np.newaxis] * np.eye(scales.shape[1])
    return np.linalg.solve(regularized, (right_side + ridge * scales)[..., np.newaxis])[..., 0]


def fit_scales(weights: Array, bits: int, costs: Array | None = None) -> Array:
    """Returns [rows, bits] scales for [rows, columns] weights.

    `costs` weigh the columns' errors.
    """
    rows = _SortedRows(weights, costs)
    scales, explained = rows.refined(rows.greedy(bits))
    if bits > 2:
        # Greedy scales shrink too slowly to use many planes well, and refinement stays near them.
        even, by_even = rows.refined(rows.even(bits))
        scales = np.where((by_even > explained)[:, np.newaxis], even, scales)
    return np.asarray(np.abs(scales) * rows.peaks, np.float32)


class _SortedRows:
    """Sorted magnitudes with prefix sums, so a refinement round costs O(levels), not O(weights)."""

    def __init__(self, weights: Array, costs: Array | None) -> None:
        magnitudes = np.abs(weights)
        self.peaks = magnitudes.max(axis=1, keepdims=True)
        magnitudes /= np.where(self.peaks > 0, self.peaks, 1)
        rows, columns = weights.shape
        if costs is None:
            self._magnitudes = np.sort(magnitudes, axis=1)
            self._costs = np.full(weights.shape, 1 / columns, np.float32)
        else:
            order = np.argsort(magnitudes, axis=1)
            self._magnitudes = np.take_along_axis(magnitudes, order, axis=1)
            self._costs = (costs / costs.sum())[order]
        self._prefix_sums = np.zeros((2, rows, columns + 1))
        np.cumsum(self._costs, axis=1, dtype=np.float64, out=self._prefix_sums[0, :, 1:])
        weighted = self._costs * self._magnitudes
        np.cumsum(weighted, axis=1, dtype=np.float64, out=self._prefix_sums[1, :, 1:])
        self._rows = np.arange(rows)[:, np.newaxis]
        # Rows are set apart along one line, so that one search serves them all.
        self._search_keys = (self._magnitudes + 2.0 * self._rows).reshape(-1)

    def greedy(self, bits: int) -> Array:
        """Each plane takes the mean magnitude of what those before it have left."""
        residual, scales = self._magnitudes, []
        for _ in range(bits):
            scales.append(np.einsum("rc,rc->r", residual, self._costs))
            residual = np.abs(residual - scales[-1][:, np.newaxis])
        return np.stack(scales, axis=1, dtype=np.float64)

    def even(self, bits: int) -> Array:
        """Returns a uniform grid, between the best for normal values and one that clips nothing."""
        deviations = np.sqrt(
            np.einsum("rc,rc,rc->r", self._magnitudes, self._magnitudes, self._costs)
        )
        normal, whole = deviations * _NORMAL_STEPS[bits - 1], 2 / (2**bits - 1)
        blend = min(max(bits - 3, 0) / 3, 1)
        steps = normal ** (1 - blend) * whole**blend
        return np.asarray(np.outer(steps, 2.0 ** np.arange(bits - 2, -2, -1)))

    def refined(self, scales: Array) -> tuple[Array, Array]:
        """Alternates nearest codes and least-squares scales. Also gives the energy explained."""
        bits = scales.shape[1]
        signs = _signs(bits)
        outer = np.einsum("cp,cq->cpq", signs, signs).reshape(len(signs), -1)
        for _ in range(_ROUNDS[bits - 1]):
            levels = scales @ signs.T
            counts, sums = self._cells(np.abs(levels))
            right_side = np.copysign(sums, levels) @ signs
            scales = _solve_ridge((counts @ outer).reshape(-1, bits, bits), right_side, scales)
        return scales, np.einsum("rp,rp->r", scales, right_side)

    def _cells(self, levels: Array) -> Array:
        """Returns the total cost and weighted sum of the values that are nearest to each level."""
        rows, (count, cells) = self._rows, levels.shape
        order = (np.argsort(levels, axis=1) + rows * cells).reshape(-1)
        ascending = levels.take(order).reshape(count, cells)
        borders = np.minimum((ascending[:, 1:] + ascending[:, :-1]) / 2, 1.5)
        starts, width = rows * self._prefix_sums.shape[2], self._magnitudes.shape[1]
        inner = np.searchsorted(self._search_keys, borders + 2.0 * rows) + rows
        ends = self._prefix_sums.reshape(2, -1).take(
            np.hstack([starts, inner, starts + width]), axis=1
        )
        found = np.empty((2, order.size))
        found[:, order] = np.diff(ends, axis=2).reshape(2, -1)
        return found.reshape(2, count, cells)


class Codebook:
    """The levels of many rows. Values come as [..., rows]."""

    def __init__(self, scales: Sequence[Array]) -> None:
        """Takes [rows, bits] scales for each count of bits, the most bits first."""
        levels, codes = [], []
        for row_scales in scales:
            signed = (row_scales @ _signs(row_scales.shape[1]).T).astype(np.float32)
            order = np.argsort(np.abs(signed), axis=1)
            signed = np.take_along_axis(signed, order, axis=1)
            levels.append(np.abs(signed).reshape(-1))
            codes.append(np.where(signed < 0, ~order, order).astype(np.uint8).reshape(-1))
        self._levels, self._codes = np.concatenate(levels), np.concatenate(codes)
        borders = self._levels / 2 + np.roll(self._levels, 1) / 2
        sizes = np.concatenate(
            [np.full(len(row_scales), 1 << row_scales.shape[1] - 1) for row_scales in scales]
        )
        self._starts = np.cumsum(sizes) - sizes
        strides = (1 << power for power in reversed(range(scales[0].shape[1] - 1)))
        #: The steps of a binary search: each stride, the rows that need it, and the borders that
        #: far on.
        self._search_steps = [(s, int((sizes > s).sum()), borders[s:]) for s in strides]

    def _level_indices(self, values: Array) -> Array:
        magnitudes, indices = np.abs(values), np.empty(values.shape, np.intp)
        indices[...] = self._starts
        for stride, rows, borders in self._search_steps:
            part = indices[..., :rows]
            part += (magnitudes[..., :rows] > borders.take(part)) * np.uint8(stride)
        return indices

    def nearest(self, values: Array) -> Array:
        return np.asarray(np.copysign(self._levels.take(self._level_indices(values)), values))

    def codes(self, values: Array) -> Array:
        """Returns the codes of the nearest levels. Bit p is set where plane p is +1."""
        return np.asarray(
            self._codes.take(self._level_indices(values)) ^ np.signbit(values) * np.uint8(255)
        )
