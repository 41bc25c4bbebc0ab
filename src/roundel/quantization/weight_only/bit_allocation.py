"""Shares a budget of bits among rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from roundel.ir import Array
from roundel.quantization.weight_only.matrices import Matrix
from roundel.quantization.weight_only.request import MOST_BITS, Request

#: The share of a normally distributed row's energy that is lost with 1 to 8 planes.
_LOST = np.array([0.363, 0.118, 0.0355, 0.0108, 0.0034, 0.0011, 0.00034, 0.0001])
#: Planes beyond the mean. A head needs fewer once it is known which of its words are common.
_EXTRA_FOR_HEAD, _EXTRA_FOR_KNOWN_HEAD = 2, 1


def share_bits(stakes: Sequence[Array], widths: Sequence[int], mean: float) -> list[Array]:
    """The bits of each matrix's rows, whose mean over all the weights is at most `mean`.

    A row's stake is what it would cost to lose it whole. Planes go where they save most for their
    size, and rows that are alike get them in order, which keeps the clusters few.
    """
    lengths = list(map(len, stakes))
    sizes = np.repeat(widths, lengths)
    savings = np.outer(-np.diff(_LOST), np.concatenate(stakes) / sizes)
    rows = np.argsort(-savings, axis=None, kind="stable") % len(sizes)
    taken = rows[np.cumsum(sizes[rows]) <= round((mean - 1) * sizes.sum())]
    return np.split(1 + np.bincount(taken, minlength=len(sizes)), np.cumsum(lengths)[:-1])


def plan_bits(
    matrices: Sequence[Matrix], stakes: Mapping[Matrix, Array], request: Request
) -> dict[Matrix, Array]:
    """Products, heads and tables each have a budget: a table's bits cost no time, so it has none
    to give. Matrices whose stakes are not known keep to themselves.
    """
    pools: dict[object, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        pools[(matrix.is_head, bool(matrix.products)) if matrix in stakes else matrix].append(
            matrix
        )
    planned: dict[Matrix, Array] = {}
    for pool in pools.values():
        is_known = pool[0] in stakes
        mean = request.bits
        if pool[0].is_head:
            extra = _EXTRA_FOR_KNOWN_HEAD if is_known else _EXTRA_FOR_HEAD
            mean = request.head_bits or min(mean + extra, MOST_BITS)
        own = [stakes[matrix] for matrix in pool] if is_known else [_by_length(pool[0])]
        planned |= zip(pool, share_bits(own, [m.columns for m in pool], mean), strict=True)
    return planned


def _by_length(matrix: Matrix) -> Array:
    """Stakes that put longer rows first, yet are too close for any to get two more planes."""
    energies = np.einsum("rc,rc->r", matrix.weights, matrix.weights, dtype=np.float64)
    return np.asarray(1 + energies / (energies.max() or 1))
