"""The values that a row of binary codes can take: the sums of its scales, each with either sign.

They are symmetric about zero, so all work is done on magnitudes and the positive half of them.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from roundel.ir import Array

#: For each count of bits: the step, in deviations, of the best even grid for a normal distribution.
_NORMAL_STEPS = (1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)
#: Of refinement, for each count of bits. Few planes settle quickly, and many have little to gain.
_ROUNDS = (1, 6, 8, 20, 8, 2, 2, 2)
#: Keeps a scale where it is when its plane repeats another, and least squares has no one answer.
_RIDGE = 1e-6


@cache
def _signs(bits: int) -> Array:
    """[code, plane] for the codes whose last plane is -1. The others are their complements."""
    return np.asarray((np.arange(1 << bits - 1)[:, np.newaxis] >> np.arange(bits) & 1) * 2.0 - 1)


def _solve_near(gram: Array, along: Array, scales: Array) -> Array:
    """Each row's least-squares scales, from its normal equations and the scales that it has."""
    ridge = _RIDGE * gram[:, 0, :1] + np.finfo(np.float32).tiny
    steadied = gram + ridge[..., np.newaxis] * np.eye(scales.shape[1])
    return np.linalg.solve(steadied, (along + ridge * scales)[..., np.newaxis])[..., 0]


def fit_scales(weights: Array, bits: int, costs: Array | None = None) -> Array:
    """[rows, bits] scales for [rows, columns] weights. `costs` weigh the columns' errors."""
    rows = _SortedRows(weights, costs)
    scales, explained = rows.refined(rows.greedy(bits))
    if bits > 2:
        # Greedy scales shrink too slowly to use many planes well, and refinement stays near them.
        even, by_even = rows.refined(rows.even(bits))
        scales = np.where((by_even > explained)[:, np.newaxis], even, scales)
    return np.asarray(np.abs(scales) * rows.peaks, np.float32)


class _SortedRows:
    """With running sums over sorted magnitudes, a round costs as much as there are levels."""

    def __init__(self, weights: Array, costs: Array | None) -> None:
        magnitudes = np.abs(weights)
        self.peaks = magnitudes.max(axis=1, keepdims=True)
        magnitudes /= np.where(self.peaks > 0, self.peaks, 1)
        rows, columns = weights.shape
        if costs is None:
            self._shares = np.sort(magnitudes, axis=1)
            self._costs = np.full(weights.shape, 1 / columns, np.float32)
        else:
            order = np.argsort(magnitudes, axis=1)
            self._shares = np.take_along_axis(magnitudes, order, axis=1)
            self._costs = (costs / costs.sum())[order]
        self._running = np.zeros((2, rows, columns + 1))
        np.cumsum(self._costs, axis=1, dtype=np.float64, out=self._running[0, :, 1:])
        weighted = self._costs * self._shares
        np.cumsum(weighted, axis=1, dtype=np.float64, out=self._running[1, :, 1:])
        self._rows = np.arange(rows)[:, np.newaxis]
        # Rows are set apart along one line, so that one search serves them all.
        self._line = (self._shares + 2.0 * self._rows).reshape(-1)

    def greedy(self, bits: int) -> Array:
        """Each plane takes the mean magnitude of what those before it have left."""
        left, scales = self._shares, []
        for _ in range(bits):
            scales.append(np.einsum("rc,rc->r", left, self._costs))
            left = np.abs(left - scales[-1][:, np.newaxis])
        return np.stack(scales, axis=1, dtype=np.float64)

    def even(self, bits: int) -> Array:
        """An even grid, between that for a normal distribution and that which clips nothing."""
        deviations = np.sqrt(np.einsum("rc,rc,rc->r", self._shares, self._shares, self._costs))
        normal, whole = deviations * _NORMAL_STEPS[bits - 1], 2 / (2**bits - 1)
        leaning = min(max(bits - 3, 0) / 3, 1)
        steps = normal ** (1 - leaning) * whole**leaning
        return np.asarray(np.outer(steps, 2.0 ** np.arange(bits - 2, -2, -1)))

    def refined(self, scales: Array) -> tuple[Array, Array]:
        """Alternates nearest codes and least-squares scales. Also gives the energy explained."""
        bits = scales.shape[1]
        signs = _signs(bits)
        outer = np.einsum("cp,cq->cpq", signs, signs).reshape(len(signs), -1)
        for _ in range(_ROUNDS[bits - 1]):
            levels = scales @ signs.T
            counts, sums = self._cells(np.abs(levels))
            along = np.copysign(sums, levels) @ signs
            scales = _solve_near((counts @ outer).reshape(-1, bits, bits), along, scales)
        return scales, np.einsum("rp,rp->r", scales, along)

    def _cells(self, levels: Array) -> Array:
        """For each level: the cost of the values that are nearest to it, and their weighted sum."""
        rows, (count, cells) = self._rows, levels.shape
        order = (np.argsort(levels, axis=1) + rows * cells).reshape(-1)
        rising = levels.take(order).reshape(count, cells)
        borders = np.minimum((rising[:, 1:] + rising[:, :-1]) / 2, 1.5)
        starts, width = rows * self._running.shape[2], self._shares.shape[1]
        inner = np.searchsorted(self._line, borders + 2.0 * rows) + rows
        ends = self._running.reshape(2, -1).take(np.hstack([starts, inner, starts + width]), axis=1)
        found = np.empty((2, order.size))
        found[:, order] = np.diff(ends, axis=2).reshape(2, -1)
        return found.reshape(2, count, cells)


class Codebook:
    """The levels of many rows. Values come as [..., rows]."""

    def __init__(self, scales: Sequence[Array]) -> None:
        """From [rows, bits] for each count of bits, the most first."""
        levels, codes = [], []
        for each in scales:
            signed = (each @ _signs(each.shape[1]).T).astype(np.float32)
            order = np.argsort(np.abs(signed), axis=1)
            signed = np.take_along_axis(signed, order, axis=1)
            levels.append(np.abs(signed).reshape(-1))
            codes.append(np.where(signed < 0, ~order, order).astype(np.uint8).reshape(-1))
        self._levels, self._codes = np.concatenate(levels), np.concatenate(codes)
        borders = self._levels / 2 + np.roll(self._levels, 1) / 2
        sizes = np.concatenate([np.full(len(each), 1 << each.shape[1] - 1) for each in scales])
        self._starts = np.cumsum(sizes) - sizes
        strides = (1 << power for power in reversed(range(scales[0].shape[1] - 1)))
        #: Of a binary search: each stride, the rows that need it, and the borders that far on.
        self._steps = [(s, int((sizes > s).sum()), borders[s:]) for s in strides]

    def _places(self, values: Array) -> Array:
        magnitudes, places = np.abs(values), np.empty(values.shape, np.intp)
        places[...] = self._starts
        for stride, rows, borders in self._steps:
            part = places[..., :rows]
            part += (magnitudes[..., :rows] > borders.take(part)) * np.uint8(stride)
        return places

    def nearest(self, values: Array) -> Array:
        return np.asarray(np.copysign(self._levels.take(self._places(values)), values))

    def codes(self, values: Array) -> Array:
        """Of the nearest levels. Bit p is set where plane p is +1."""
        return np.asarray(
            self._codes.take(self._places(values)) ^ np.signbit(values) * np.uint8(255)
        )
