"""Declares random numbers from the counter-based generator Philox 4×32-10 (Salmon et al., 2011).

The numbers follow from the seeds as in TensorFlow and LiteRT, and have the same bits everywhere.
"""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import ceil_div, size_hint
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ir.state import RANDOM_KEY
from roundel.lang import Value
from roundel.lang.interpreter import interpret
from roundel.lang.libm.sampling import box_muller, class_weight
from roundel.lang.targets.base import PORTABLE
from roundel.ops.core.checks import (
    INDEX_TYPES,
    expect,
    expect_one_element,
    expect_rank,
    known_dims,
    known_list,
)
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Support

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
#: What each round adds to the key.
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
#: The key under which TensorFlow scrambles a seed.
SEED_KEY = 0x3EC8F720, 0x02461E29
#: The blocks that MULTINOMIAL passes over for every four samples of a row.
MULTINOMIAL_SKIP = 2048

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


def _words(*numbers: int) -> list[int]:
    """Splits 64-bit numbers into their low and high words."""
    return [number >> shift & _WORD for number in numbers for shift in (0, 32)]


def _fractions(words: Array) -> Array:
    return np.asarray(words % 2**23 / 2**23, np.float32)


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
        scrambled = [int(word) for word in philox(_words(*known_list(self.seed)), SEED_KEY)]
        count = size_hint(self.output.size)
        groups = philox([np.arange(ceil_div(count, 4)), 0, *scrambled[2:]], scrambled[:2])
        words = np.stack(groups, axis=1).reshape(-1)[:count]
        return _fractions(words).reshape(self.output.static_shape)


class Sampler(Operator):
    """The base of operators that draw new numbers on each run, from a generator that is state.

    The state is the number of the next block of four words, and the session's seed. Operators whose
    two seeds are both 0 share one generator, so that their numbers are independent.
    """

    seed: int = 0
    seed2: int = 0

    state_inputs = ("state",)
    exact_in_floats = True

    @property
    def seeds(self) -> list[int]:
        """The file has 64 bits for each, of which LiteRT reads the low 32 as a signed number."""
        return [(seed + 2**31) % 2**32 - 2**31 for seed in (self.seed, self.seed2)]

    def hidden_state(self) -> Tensor:
        own = f" {self.seeds} {self.output.name}" if any(self.seeds) else ""
        return Tensor("generator", DType.INT64, (2,), state_key=RANDOM_KEY + own)

    def check(self) -> None:
        # Each subclass declares `state` last, where linking puts the hidden state.
        state = self.inputs[-1]
        expect(state and state.is_variable and state.shape == (2,), "it has too many inputs")

    def draw(self, state: Array, blocks: int, skipped: int) -> Array:
        """Returns the words of the next blocks, and moves the state on by `skipped` blocks."""
        (position, stream), (seed, seed2) = state.tolist(), self.seeds
        state[0] += skipped
        numbers = position + np.arange(blocks)
        counter = [numbers & _WORD, numbers >> 32 & _WORD, *_words(stream ^ seed2)]
        return np.stack(philox(counter, _words(seed)), axis=1).reshape(-1)


class FloatSampler(Sampler):
    shape: Tensor
    state: Tensor | None

    signatures = ((INDEX_TYPES, DType.INT64, DType.FLOAT32),)
    shape_inputs = ("shape",)

    def check(self) -> None:
        super().check()
        expect_rank(self.shape, 1)

    def infer(self) -> InferredShape:
        return known_dims(self.shape)

    def from_uniform(self, fractions: Array) -> Array:
        return fractions

    def evaluate(self, shape: Array, state: Array) -> Array:
        count = size_hint(self.output.size)
        blocks = ceil_div(count, 4)
        numbers = self.from_uniform(_fractions(self.draw(state, blocks, blocks)))
        return numbers[:count].reshape(self.output.static_shape)


@operator("RANDOM_UNIFORM", options="RandomOptions")
class RandomUniform(FloatSampler):
    """Uniform random numbers from 0 to below 1, which are new on each run."""

    litert = Support()


def _first_normal(a: Value, b: Value) -> Value:
    return box_muller(PORTABLE, a, b)[0]


def _second_normal(a: Value, b: Value) -> Value:
    return box_muller(PORTABLE, a, b)[1]


@operator("RANDOM_STANDARD_NORMAL", options="RandomOptions")
class RandomStandardNormal(FloatSampler):
    """Normal random numbers of mean 0 and variance 1, which are new on each run."""

    litert = Support()

    def from_uniform(self, fractions: Array) -> Array:
        pairs = fractions[::2], fractions[1::2]
        normals = [interpret(half, *pairs) for half in (_first_normal, _second_normal)]
        return np.stack(normals, axis=1).reshape(-1)


@operator("MULTINOMIAL", options="RandomOptions")
class Multinomial(Sampler):
    """Draws `count` classes for each row of logits. One that is not finite is never drawn."""

    logits: Tensor
    count: Tensor
    state: Tensor | None

    signatures = ((DType.FLOAT32, DType.INT32, DType.INT64, INDEX_TYPES),)
    shape_inputs = ("count",)
    litert = Support()

    def check(self) -> None:
        super().check()
        expect_rank(self.logits, 2)
        expect_one_element(self.count)
        expect(must_be_at_most(1, self.logits.shape[1]), f"tensor {self.logits} has no classes")

    def infer(self) -> InferredShape:
        return [self.logits.shape[0], *known_dims(self.count)]

    def evaluate(self, logits: Array, count: Array, state: Array) -> Array:
        rows, samples = self.output.static_shape
        skipped = rows * ceil_div(samples, 4) * MULTINOMIAL_SKIP
        words = self.draw(state, ceil_div(rows * samples, 2), skipped)[: 2 * rows * samples]
        fractions = ((words[::2] << 12 | words[1::2] >> 20) & _WORD).reshape(rows, samples)
        greatest = np.where(np.isfinite(logits), logits, -np.inf).max(axis=1, keepdims=True)
        cumulative = interpret(class_weight, logits, greatest).astype(np.uint64).cumsum(axis=1)
        total = cumulative[:, -1:]
        targets = (total >> 32) * fractions + ((total & _WORD) * fractions >> 32)
        classes = [np.searchsorted(*row, "right") for row in zip(cumulative, targets, strict=True)]
        return np.array(classes, self.output.dtype.numpy).reshape(rows, samples)
