"""Generates random numbers by Philox 4×32-10, with a block of four words in each vector lane.

The float arithmetic is always strict, so a seed gives the same bits on every target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, U32, U64, Value, maximum, select
from roundel.lang.libm.sampling import box_muller, class_weight
from roundel.lang.shuffles import pick_lanes
from roundel.ops.math.random import (
    MULTINOMIAL_SKIP,
    PHILOX_KEY_STEPS,
    PHILOX_MULTIPLIERS,
    PHILOX_ROUNDS,
    SEED_KEY,
)

_BITS_OF_ONE = 0x3F800000

#: Takes the numbers of blocks as uint32, and returns the four words of each.
_Blocks = Callable[[Value], list[Value]]


def _halves(wide: Value) -> list[Value]:
    """Returns the low and the high word."""
    return [wide.to(U32), (wide >> 32).to(U32)]


def _philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    a, b, c, d = counter
    for _ in range(PHILOX_ROUNDS):
        (a_low, a_high), (c_low, c_high) = (
            _halves(word.to(U64) * multiplier)
            for word, multiplier in zip((a, c), PHILOX_MULTIPLIERS, strict=True)
        )
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _fill(builder: KernelBuilder, output: View, blocks: _Blocks, *, is_normal: bool) -> None:
    """Fills a vector with four numbers from each block."""

    def numbers(block: Value) -> list[Value]:
        floats = [((w & 0x7FFFFF) | _BITS_OF_ONE).bitcast(F32) - 1.0 for w in blocks(block)]
        if not is_normal:
            return floats
        return [*box_muller(builder.isa, *floats[:2]), *box_muller(builder.isa, *floats[2:])]

    builder.strict = True
    lanes, total = builder.isa.lanes, builder.index(builder.size(output.shape[0]))
    in_vectors = total - total % (4 * lanes) if lanes > 1 else 0
    if lanes > 1:
        with builder.loop(0, in_vectors, 4 * lanes) as first:
            block = (builder.index(first) >> 2).to(U32)
            parts = numbers(block + builder.constant(U32.of(lanes), tuple(range(lanes))))
            for start in range(0, 4 * lanes, lanes):
                picks = [n % 4 * lanes + n // 4 for n in range(start, start + lanes)]
                builder.pointer(output, [first + start]).store(pick_lanes(parts, picks))
    with builder.loop(in_vectors, total, 4) as first:
        for n, number in enumerate(numbers((builder.index(first) >> 2).to(U32))):
            with builder.when(total > first + n):
                builder.pointer(output, [first + n]).store(number)


@dataclass(frozen=True)
class StatelessUniform(Kernel):
    seed: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        seeds = [builder.pointer(self.seed, [n]).load().to(I64) for n in (0, 1)]
        words = [word for seed in seeds for word in _halves(seed)]
        scrambled = _philox(words, [builder.constant(U32, word) for word in SEED_KEY])

        def blocks(block: Value) -> list[Value]:
            return _philox([block, builder.constant(U32, 0), *scrambled[2:]], scrambled[:2])

        _fill(builder, self.output, blocks, is_normal=False)


@dataclass(frozen=True)
class Generator:
    """The operands of `ops.math.random.Sampler`."""

    state: View
    seeds: View

    def take(self, builder: KernelBuilder, count: Value) -> _Blocks:
        """Moves the state on by `count` blocks, and returns the function that computes those."""
        state, seeds = builder.pointer(self.state), builder.pointer(self.seeds)
        position, stream = state.load(), (state + 1).load() ^ (seeds + 1).load()
        key = _halves(seeds.load())
        state.store(position + count.to(I64))
        return lambda block: _philox([*_halves(position + block.to(I64)), *_halves(stream)], key)


@dataclass(frozen=True)
class RandomFloats(Kernel):
    generator: Generator
    output: View
    is_normal: bool

    def emit(self, builder: KernelBuilder) -> None:
        count = (builder.index(builder.size(self.output.shape[0])) + 3) >> 2
        _fill(builder, self.output, self.generator.take(builder, count), is_normal=self.is_normal)


@dataclass(frozen=True)
class DrawClasses(Kernel):
    """Samples each row's classes by a binary search of their cumulative weights."""

    generator: Generator
    logits: View
    cumulative: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        builder.strict = True
        rows, samples = (builder.index(builder.size(dim)) for dim in self.output.shape)
        blocks = self.generator.take(
            builder, rows.to(I64) * ((samples + 3) >> 2).to(I64) * MULTINOMIAL_SKIP
        )
        with builder.loop(0, rows) as row:
            total = self._accumulate(builder, builder.index(row))
            with builder.loop(0, samples) as sample:
                draw = samples * row + sample
                words, is_odd = blocks((draw >> 1).to(U32)), (draw & 1).not_equal(0)
                high, low = (select(is_odd, words[n + 2], words[n]) for n in (0, 1))
                fraction = (high << 12 | low >> 20).to(U64)
                target = (total >> 32) * fraction + ((total & 0xFFFFFFFF) * fraction >> 32)
                found = self._search(builder, target)
                builder.pointer(self.output, [row, sample]).store(found.to(self.output.element))

    def _accumulate(self, builder: KernelBuilder, row: Value) -> Value:
        classes, fold = builder.size(self.logits.shape[1]), ReduceOp.MAX
        lanes = builder.isa.lanes if builder.target.has_fast_vectors else 1
        maxima = builder.variable(builder.constant(F32.of(lanes), -inf))
        for first, count in builder.sweep(0, classes, lanes):
            logits = builder.pointer(self.logits, [row, first]).load(count, lanes)
            finite = fold.masked(select(logits < inf, logits, -inf), count)
            maxima.value = maximum(maxima.value, finite)
        greatest = fold.across_lanes(maxima.value)
        for first, count in builder.sweep(0, classes, lanes):
            logits = builder.pointer(self.logits, [row, first]).load(count)
            weights = class_weight(logits, greatest).to(I32).to(U64)
            builder.pointer(self.cumulative, [first]).store(weights, count)
        total = builder.variable(builder.constant(U64, 0))
        with builder.loop(0, classes) as n:
            weight = builder.pointer(self.cumulative, [n])
            total.value += weight.load()
            weight.store(total.value)
        return total.value

    def _search(self, builder: KernelBuilder, target: Value) -> Value:
        """Returns the first class whose cumulative weight is above the target."""
        low = builder.variable(builder.index(0))
        high = builder.variable(builder.index(builder.size(self.logits.shape[1])))
        with builder.while_(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            is_above = builder.pointer(self.cumulative, [middle]).load() > target
            low.value = select(is_above, low.value, middle + 1)
            high.value = select(is_above, middle, high.value)
        return low.value
