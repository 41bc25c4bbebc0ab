"""Shares a budget of bits among rows."""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array

#: The share of a normally distributed row's energy that is lost with 1 to 8 planes.
_LOST = np.array([0.363, 0.118, 0.0355, 0.0108, 0.0034, 0.0011, 0.00034, 0.0001])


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
