"""Declares random numbers from the counter-based generator Philox 4×32-10 (Salmon et al., 2011)."""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import ceil_div, size_hint
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import INDEX_TYPES, expect, expect_rank, known_dims, known_list
from roundel.ops.core.declaration import InferredShape, Operator, custom_operator

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
#: What each round adds to the key.
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
#: The key under which TensorFlow scrambles a seed.
SEED_KEY = 0x3EC8F720, 0x02461E29

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Array | int], key: Sequence[int]) -> list[Array]:
    """Returns four random 32-bit words for each counter of four words."""
    words: list[Array] = [np.array(word, np.uint64) for word in np.broadcast_arrays(*counter)]
    a, b, c, d = words
    for round_index in range(PHILOX_ROUNDS):
        k0, k1 = (
            k + round_index * step & _WORD for k, step in zip(key, PHILOX_KEY_STEPS, strict=True)
        )
        first, second = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ k0, second & _WORD, (first >> 32) ^ d ^ k1, first & _WORD
    return [a, b, c, d]


@custom_operator("StatelessRandomUniform")
class StatelessRandomUniform(Operator):
    """Numbers from 0 to below 1 that depend only on a seed of two integers, as TensorFlow's do."""

    shape: Tensor
    seed: Tensor

    signatures = ((INDEX_TYPES, INDEX_TYPES, DType.FLOAT32),)
    shape_inputs = ("shape",)

    def check(self) -> None:
        expect_rank(self.shape, 1)
        expect(must_equal(self.seed.size, 2), f"tensor {self.seed} must have two elements")

    def infer(self) -> InferredShape:
        return known_dims(self.shape)

    def evaluate(self, shape: Array, seed: Array) -> Array:
        words = [number >> shift & _WORD for number in known_list(self.seed) for shift in (0, 32)]
        scrambled = [int(word) for word in philox(words, SEED_KEY)]
        count = size_hint(self.output.size)
        groups = philox([np.arange(ceil_div(count, 4)), 0, *scrambled[2:]], scrambled[:2])
        fractions = np.stack(groups, axis=1).reshape(-1)[:count] % 2**23
        return np.asarray(fractions / 2**23, np.float32).reshape(self.output.static_shape)
