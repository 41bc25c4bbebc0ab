"""Allocates a budget of bit planes to rows, greedily by the error that each plane removes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from roundel.ir import Array
from roundel.quantization.weight_only.matrices import Matrix
from roundel.quantization.weight_only.request import MAX_BITS, WeightOnlyRequest

#: The fraction of a normally distributed row's energy that is lost with 1 to 8 planes.
_RESIDUAL_ENERGY = np.array([0.363, 0.118, 0.0355, 0.0108, 0.0034, 0.0011, 0.00034, 0.0001])
#: Planes beyond the mean. A head needs fewer once it is known which of its words are common.
_EXTRA_FOR_HEAD, _EXTRA_FOR_KNOWN_HEAD = 2, 1


def allocate_bits(
    row_importance: Sequence[Array], widths: Sequence[int], mean: float
) -> list[Array]:
    """Returns the bits of each matrix's rows, whose mean over all the weights is at most `mean`.

    A row's importance is what it would cost to lose it whole. Planes go where they save most for
    their size, and rows that are alike get them in order, which keeps the clusters few.
    """
    row_counts = list(map(len, row_importance))
    sizes = np.repeat(widths, row_counts)
    savings = np.outer(-np.diff(_RESIDUAL_ENERGY), np.concatenate(row_importance) / sizes)
    rows = np.argsort(-savings, axis=None, kind="stable") % len(sizes)
    taken = rows[np.cumsum(sizes[rows]) <= round((mean - 1) * sizes.sum())]
    return np.split(1 + np.bincount(taken, minlength=len(sizes)), np.cumsum(row_counts)[:-1])


def plan_bits(
    matrices: Sequence[Matrix], row_importance: Mapping[Matrix, Array], request: WeightOnlyRequest
) -> dict[Matrix, Array]:
    """Returns the bits of each row of each matrix.

    Linear layers, output heads and embedding tables have separate budgets: a table's bits cost no
    time, so it has none to give. A matrix with no row importance has a budget of its own.
    """
    pools: dict[object, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        role = matrix.is_head, bool(matrix.products)
        pools[role if matrix in row_importance else matrix].append(matrix)
    planned: dict[Matrix, Array] = {}
    for pool in pools.values():
        is_known = pool[0] in row_importance
        mean = request.bits
        if pool[0].is_head:
            extra = _EXTRA_FOR_KNOWN_HEAD if is_known else _EXTRA_FOR_HEAD
            mean = request.head_bits or min(mean + extra, MAX_BITS)
        importances = (
            [row_importance[matrix] for matrix in pool]
            if is_known
            else [_importance_by_norm(pool[0])]
        )
        planned |= zip(
            pool, allocate_bits(importances, [m.columns for m in pool], mean), strict=True
        )
    return planned


def _importance_by_norm(matrix: Matrix) -> Array:
    """Ranks rows by their norms, with values too close for any row to get two more planes."""
    energies = np.einsum("rc,rc->r", matrix.weights, matrix.weights, dtype=np.float64)
    return np.asarray(1 + energies / (energies.max() or 1))
