"""Defines the strict forms of rotary embeddings and attention."""

from math import sqrt

import numpy as np

from roundel.ir import Array
from roundel.ops.nn.attention import Attention, Rope, rotate_half
from roundel.reference.strict.arithmetic import ordered_matmul
from roundel.reference.strict.recurrent import strict_product
from roundel.reference.strict.reductions import ordered_softmax
from roundel.reference.strict.registry import defines


@defines(Rope)
def _rope(op: Rope, x: Array, sines: Array, cosines: Array) -> Array:
    return np.asarray(x * cosines + rotate_half(x, op.mode) * sines)


@defines(Attention)
def _attention(op: Attention, *arrays: Array) -> Array:
    """Scores all positions of the caches, and gives those that the step does not see no weight."""

    def attend(query: Array, keys: Array, values: Array, mask: Array, attended: int) -> Array:
        scores = ordered_matmul(query, keys.transpose(1, 2, 0))
        scores = scores * np.float32(1 / sqrt(query.shape[-1])) + mask
        scores[..., attended:] = -np.inf
        return ordered_matmul(ordered_softmax(scores), values.transpose(1, 0, 2))

    projections = map(strict_product, (op.q_proj, op.kv_proj, op.o_proj))
    return op.step(arrays, list(projections), attend)
