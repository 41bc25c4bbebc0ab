"""Rounds weights by GPTQ, so that their errors cancel on the inputs that a layer really meets.

An error `e` in one row of weights adds `e @ H @ e` to the layer's squared output error, where the
Hessian `H` is the mean outer product of its inputs. GPTQ (Frantar et al., 2022) rounds one column
at a time, and shifts the columns that are still to be rounded so as to make up for the error so
far. `Gptq` is that algorithm for any rounding function. `round_to_integers` applies it to integer
weights, and `BlockDiagonalGptq` to the wide matrices of the weight-only formats.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundel.ir import Array

#: Columns that are rounded one by one, before a single matrix product passes their errors on.
_PANEL_COLUMNS = 32

#: Takes a column's index and its values, and returns the nearest values that the format can hold.
#: With a batch of Hessians, the index is a list that has one entry for each.
RoundColumn = Callable[[Any, Array], Array]


class Gptq:
    """The column order and error feedback of GPTQ, for one Hessian or a batch of them."""

    def __init__(self, hessian: Array, damping: Array) -> None:
        """Factors a [columns, columns] or [batch, columns, columns] Hessian.

        `damping` is added to its diagonal. That keeps it positive definite, and pulls the result
        towards plain rounding.
        """
        diagonal = np.diagonal(hessian, axis1=-2, axis2=-1)
        #: The columns with the largest inputs go first (activation order), while many others can
        #: still absorb their error.
        self._order = np.argsort(-diagonal, axis=-1, kind="stable")

        # In rounding order, the damped Hessian is U D U.T for a unit upper triangular U. That is
        # the Cholesky factorization of the reversed matrix, so the paper's inverse is not needed.
        reverse = self._order[..., ::-1]
        damped = _permuted(hessian, reverse)
        damped_diagonal = np.einsum("...ii->...i", damped)
        damped_diagonal += np.take_along_axis(np.broadcast_to(damping, diagonal.shape), reverse, -1)
        lower = np.linalg.cholesky(damped)
        roots = np.diagonal(lower, axis1=-2, axis2=-1).copy()
        lower = np.divide(lower, roots[..., np.newaxis, :], dtype=np.float32)

        #: U.T. Entry [k, j] is how much of the j-th rounded column's error the k-th takes up.
        self._feedback = np.ascontiguousarray(lower[..., ::-1, ::-1].mT)
        #: D, by column: the cost of a squared unit of rounding error, after compensation.
        self.column_costs = np.take_along_axis(np.square(roots), np.argsort(reverse), axis=-1)

    def compensate(self, columns: Array, round_column: RoundColumn) -> Array:
        """Returns error-compensated weights, not yet rounded. `columns` is [..., columns, rows].

        Each is its weight plus the feedback from the columns that were rounded before it. Rounding
        them to nearest, as `round_column` does, gives the GPTQ result.
        """
        # A column holds its weights until it is rounded, and their errors from then on.
        errors = _take_rows(columns, self._order)
        targets = np.empty_like(errors)
        indices = self._order.T.tolist()
        for start in range(0, len(indices), _PANEL_COLUMNS):
            panel = slice(start, start + _PANEL_COLUMNS)
            from_earlier_panels = self._feedback[..., panel, :start] @ errors[..., :start, :]
            np.add(errors[..., panel, :], from_earlier_panels, out=targets[..., panel, :])
            for k, index in enumerate(indices[panel], start):
                from_this_panel = self._feedback[..., k : k + 1, start:k] @ errors[..., start:k, :]
                target = targets[..., k, :]
                target += from_this_panel[..., 0, :]
                errors[..., k, :] -= round_column(index, target)
        del errors
        return _take_rows(targets, np.argsort(self._order))


def _permuted(hessian: Array, order: Array) -> Array:
    """Returns a Hessian, or each of a batch, in float64 with its rows and columns in that order."""
    rows = _take_rows(hessian, order)
    permuted = np.empty(hessian.shape, np.float64)
    for index in np.ndindex(order.shape[:-1]):
        permuted[index] = rows[index].take(order[index], axis=1)
    return permuted


def _take_rows(matrix: Array, order: Array) -> Array:
    """Returns a copy of a matrix, or of each matrix of a batch, with its rows in that order."""
    if order.ndim == 1:
        return matrix[order]
    return matrix[np.arange(len(order))[:, np.newaxis], order]


def round_to_integers(
    weights: Array,
    hessian: Array,
    scales: Array,
    least: Array | int,
    greatest: Array | int,
    *,
    damping: float = 0.01,
    noise: Array | float = 0.0,
) -> Array:
    """Returns integers q within the limits that make e @ hessian @ e small, for e = w - q * scale.

    `weights` are [..., rows, columns], and `hessian` is [..., columns, columns]. Scales and limits
    broadcast to [..., rows, 1]. `damping` is a fraction of the Hessian's mean diagonal, and `noise`
    is added to that diagonal. The integers are held in float32.
    """
    row_count, column_count = weights.shape[-2:]
    diagonal = np.diagonal(hessian, axis1=-2, axis2=-1) + noise
    mean_diagonal = diagonal.mean(-1, np.float64, keepdims=True)
    added = np.where(mean_diagonal > 0, damping * mean_diagonal + noise, 1)
    hessian = hessian.reshape(-1, column_count, column_count)
    gptq = Gptq(hessian, added.reshape(len(hessian), -1))

    def by_row(values: Array | int) -> Array:
        broadcast = np.broadcast_to(values, (*weights.shape[:-1], 1))
        return np.ascontiguousarray(broadcast.reshape(len(hessian), row_count), np.float32)

    # Rows are independent, so each can be counted in its own steps.
    in_steps = np.divide(weights, scales, dtype=np.float32).reshape(-1, row_count, column_count)
    low, high = by_row(least), by_row(greatest)

    def round_column(_: list[int], values: Array) -> Array:
        np.maximum(np.rint(values, out=values), low, out=values)
        return np.asarray(np.minimum(values, high, out=values))

    # It rounds in place, so the compensated weights are the integers.
    return gptq.compensate(in_steps.mT, round_column).mT.reshape(weights.shape)


class BlockDiagonalGptq:
    """GPTQ for a Hessian that is zero outside square blocks, each of which is factored alone."""

    def __init__(self, blocks: Sequence[Array], own_damping: float, median_damping: float) -> None:
        """Each diagonal entry gains `own_damping` of itself, and `median_damping` of the median.

        A fraction of the mean would drown most columns, since a transformer has a few outlier
        channels that are enormous.
        """
        diagonals = [np.diagonal(block).astype(np.float64) for block in blocks]
        positive = np.concatenate([diagonal[diagonal > 0] for diagonal in diagonals])
        #: The median diagonal entry, which is the unit of `column_costs`.
        self.cost_unit = float(np.median(positive)) if positive.size else 1.0
        self._blocks = [
            Gptq(block, own_damping * diagonal + median_damping * self.cost_unit)
            for block, diagonal in zip(blocks, diagonals, strict=True)
        ]
        costs = np.concatenate([block.column_costs for block in self._blocks])
        #: The cost of a squared unit of rounding error in each column, after compensation.
        self.column_costs: Array = (costs / self.cost_unit).astype(np.float32)

    def compensate(self, columns: Array, round_column: RoundColumn) -> Array:
        """Applies `Gptq.compensate` to each block of weights that are laid out [columns, rows]."""
        targets, start = [], 0
        for block in self._blocks:

            def round_in_block(index: int, values: Array, offset: int = start) -> Array:
                return round_column(offset + index, values)

            end = start + len(block.column_costs)
            targets.append(block.compensate(columns[start:end], round_in_block))
            start = end
        return targets[0] if len(targets) == 1 else np.concatenate(targets)
