"""Turns a study's sums into estimates, which lean on plain assumptions where samples are few."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.fisher import Moment
from roundel.quantization.weight_only.matrices import Matrix, Stack

#: Shares of a column's energy that count as noise: always, and for each column per vector seen.
_DAMPING, _DAMPING_PER_COLUMN = 0.03, 0.4
#: The share of a matrix's importance that goes to its rows whatever the samples say.
_SPREAD = 0.3
#: What both grow by when the samples are made up, and over the count of vectors when they are few.
_DOUBT_IF_INVENTED, _DOUBT_IF_ALONE = 0.3, 4


class Evidence(NamedTuple):
    gptq: BlockDiagonalGptq
    #: What it would cost to lose each row of each matrix, if any gradient has reached them.
    stakes: list[Array] | None


def weigh(
    stack: Stack, moments: Sequence[Moment], vocabulary: Array | None, *, is_invented: bool
) -> Evidence:
    """`vocabulary` has the expected frequencies of a language model's tokens."""
    count = max(moment.count for moment in moments)
    felt = [moment for moment in moments if moment.energies.any()]
    factors = [m.energies.sum() / m.weight if felt else np.float64(1) for m in moments]
    parts = zip(*(moment.blocks for moment in moments), strict=True)
    blocks = [np.tensordot(factors, part, axes=1) for part in parts]
    doubt = _DOUBT_IF_INVENTED * is_invented + _DOUBT_IF_ALONE / count
    damping = _DAMPING + doubt
    gptq = BlockDiagonalGptq(
        blocks, damping + _DAMPING_PER_COLUMN * len(blocks[0]) / count, damping
    )
    if not felt:
        return Evidence(gptq, None)
    shares = np.mean([moment.energies / moment.energies.sum() for moment in felt], axis=0)
    stakes = []
    for matrix, own in zip(stack, split_rows(stack, shares), strict=True):
        smoothed = _smoothed(matrix, own, vocabulary, min(_SPREAD + doubt, 1))
        weights = matrix.weights
        energies = np.einsum("rc,rc,c->r", weights, weights, gptq.column_costs, dtype=np.float64)
        if matrix.lookups:
            # A short row, as markers have, may be normalized before it is used.
            energies = np.maximum(energies, np.median(energies))
        stakes.append(smoothed * energies * gptq.cost_unit)
    return Evidence(gptq, stakes)


def split_rows(stack: Stack, values: Array) -> list[Array]:
    return np.split(values, np.cumsum([matrix.rows for matrix in stack[:-1]], dtype=np.intp))


def _smoothed(matrix: Matrix, shares: Array, vocabulary: Array | None, part: float) -> Array:
    """A row that the samples never needed may be needed later."""
    holds_words = matrix.is_head or bool(matrix.lookups)
    prior = np.ones(matrix.rows)
    if holds_words and vocabulary is not None and len(vocabulary) == matrix.rows:
        prior = vocabulary
    return np.asarray((1 - part) * shares + part * shares.sum() * prior / prior.sum())
