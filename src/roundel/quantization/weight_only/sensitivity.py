"""Turns Fisher statistics into row importances and a damped Hessian for GPTQ.

The estimates shrink towards a prior, the more so where the samples are few or synthetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.fisher import FisherFactors
from roundel.quantization.weight_only.matrices import Matrix, MatrixStack

#: The Hessian's damping: a constant, and a factor of the number of columns per vector seen.
_DAMPING, _DAMPING_PER_COLUMN = 0.03, 0.4
#: The fraction of a matrix's importance that goes to its rows whatever the samples say.
_PRIOR_WEIGHT = 0.3
#: Damping and prior grow by the first for synthetic samples, and by the second over the number of
#: vectors seen.
_SYNTHETIC_UNCERTAINTY, _SINGLE_VECTOR_UNCERTAINTY = 0.3, 4


class Sensitivity(NamedTuple):
    gptq: BlockDiagonalGptq
    #: What it would cost to lose each row of each matrix, if any gradient has reached them.
    row_importance: list[Array] | None


def estimate_sensitivity(
    stack: MatrixStack,
    moments: Sequence[FisherFactors],
    token_frequencies: Array | None,
    *,
    is_synthetic: bool,
) -> Sensitivity:
    """Combines the statistics of a stack's uses. Only a language model has token frequencies."""
    count = max(moment.count for moment in moments)
    with_gradients = [moment for moment in moments if moment.energies.any()]
    factors = [m.energies.sum() / m.weight if with_gradients else np.float64(1) for m in moments]
    parts = zip(*(moment.blocks for moment in moments), strict=True)
    blocks = [np.tensordot(factors, terms, axes=1) for terms in parts]
    uncertainty = _SINGLE_VECTOR_UNCERTAINTY / count
    if is_synthetic:
        uncertainty += _SYNTHETIC_UNCERTAINTY
    damping = _DAMPING + uncertainty
    gptq = BlockDiagonalGptq(
        blocks, damping + _DAMPING_PER_COLUMN * len(blocks[0]) / count, damping
    )
    if not with_gradients:
        return Sensitivity(gptq, None)
    fractions = np.mean(
        [moment.energies / moment.energies.sum() for moment in with_gradients], axis=0
    )
    row_importance = []
    for matrix, own_fractions in zip(stack, split_rows(stack, fractions), strict=True):
        smoothed = _smoothed(
            matrix, own_fractions, token_frequencies, min(_PRIOR_WEIGHT + uncertainty, 1)
        )
        weights = matrix.weights
        energies = np.einsum("rc,rc,c->r", weights, weights, gptq.column_costs, dtype=np.float64)
        if matrix.lookups:
            # A row of small norm, as special tokens have, may be normalized before it is used.
            energies = np.maximum(energies, np.median(energies))
        row_importance.append(smoothed * energies * gptq.cost_unit)
    return Sensitivity(gptq, row_importance)


def split_rows(stack: MatrixStack, values: Array) -> list[Array]:
    return np.split(values, np.cumsum([matrix.rows for matrix in stack[:-1]], dtype=np.intp))


def _smoothed(
    matrix: Matrix, fractions: Array, token_frequencies: Array | None, prior_weight: float
) -> Array:
    """Mixes in a prior, since a row that the samples never needed may be needed later."""
    holds_words = matrix.is_head or bool(matrix.lookups)
    prior = np.ones(matrix.rows)
    if holds_words and token_frequencies is not None and len(token_frequencies) == matrix.rows:
        prior = token_frequencies
    return np.asarray(
        (1 - prior_weight) * fractions + prior_weight * fractions.sum() * prior / prior.sum()
    )
