"""Rounds weights so that their errors cancel on the inputs that the layer really meets."""

import numpy as np

from roundel.ir import Array

#: Columns that are rounded one by one, before a matrix product passes their errors on.
_PANEL = 64


def round_compensating(
    weights: Array,
    hessian: Array,
    steps: Array,
    least: Array | int,
    greatest: Array | int,
    *,
    damping: float = 0.01,
) -> Array:
    """Whole numbers q within the limits that make e @ hessian @ e small, for e = w - q * step.

    `weights` are [..., rows, columns], and `hessian` is [..., columns, columns]: the mean outer
    product of the inputs. Steps and limits broadcast to the weights, so they may differ by row or
    by block. Columns are rounded in turn, the most excited first, and those to come make up for the
    error so far. `damping`, a share of the mean diagonal, pulls the result towards plain rounding.
    """
    order = np.argsort(-np.diagonal(hessian, axis1=-2, axis2=-1), axis=-1, kind="stable")
    feedback = _feedback(hessian, order, damping)

    def by_column(values: Array | int) -> Array:
        whole = np.broadcast_to(np.asarray(values, np.float32), weights.shape)
        return np.take_along_axis(whole.swapaxes(-1, -2), order[..., None], axis=-2)

    exact, step, low, high = map(by_column, (weights, steps, least, greatest))
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    columns = weights.shape[-1]
    for start in range(0, columns, _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = exact[..., panel, :] + feedback[..., panel, :start] @ errors[..., :start, :]
        for column in range(start, min(start + _PANEL, columns)):
            at = np.s_[..., column : column + 1, :]
            carried = feedback[at][..., start:column] @ errors[..., start:column, :]
            target = wanted[..., column - start, None, :] + carried
            rounded[at] = np.clip(np.rint(target / step[at]), low[at], high[at])
            errors[at] = exact[at] - rounded[at] * step[at]
    restored = np.take_along_axis(rounded, np.argsort(order)[..., None], axis=-2)
    return restored.swapaxes(-1, -2).astype(np.int32)


def _feedback(hessian: Array, order: Array, damping: float) -> Array:
    """For the columns in the order that they are rounded."""
    backwards = order[..., ::-1]
    rows = np.take_along_axis(hessian, backwards[..., None], axis=-2)
    matrix = np.take_along_axis(rows, backwards[..., None, :], axis=-1).astype(np.float64)
    diagonal = np.einsum("...ii->...i", matrix)
    level = diagonal.mean(axis=-1, keepdims=True)
    diagonal += np.where(level > 0, damping * level, 1)
    return error_feedback(matrix)[0]


def error_feedback(hessian: Array) -> tuple[Array, Array]:
    """For a damped hessian whose columns are rounded from the last to the first.

    Gives, in the order of rounding, how much of column j's error column k takes up, as [k, j]; and
    in the hessian's order, what is left of the cost of each column's error. With the reversed
    hessian as U D U.T for a unit upper triangular U, they are U[j, k] and D: no inverse is needed.
    """
    lower = np.linalg.cholesky(hessian)
    roots = np.diagonal(lower, axis1=-2, axis2=-1).copy()
    lower /= roots[..., None, :]
    feedback = np.ascontiguousarray(lower[..., ::-1, ::-1].swapaxes(-1, -2), np.float32)
    return feedback, np.square(roots)
