"""Generates tensors from scratch: shapes, ranges and random numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Shape
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import F32, I64, U32, U64, Value, select
from roundel.ops.math.random import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, SEED_KEY

_BITS_OF_ONE = 0x3F800000


@dataclass(frozen=True)
class WriteShape(Kernel):
    """Stores dimensions, which may be symbolic, in a tensor."""

    dims: Shape
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        for place, dim in enumerate(self.dims):
            size = builder.index(builder.size(dim)).to(self.output.element)
            (builder.pointer(self.output) + place).store(size)


@dataclass(frozen=True)
class BroadcastShapes(Kernel):
    """Broadcasts two shape tensors. Fails with the first two dimensions that conflict."""

    a: View
    b: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        rank = builder.size(self.output.shape[0])
        with builder.loop(0, rank) as axis:
            dims = []
            for shape in (self.a, self.b):
                size = builder.variable(builder.constant(shape.element, 1))
                place = builder.index(axis) - builder.size(self.output.shape[0] - shape.shape[0])
                with builder.when(place >= 0):
                    size.value = builder.pointer(shape, [place]).load()
                dims.append(size.value)
            a, b = dims
            with builder.when(a.not_equal(b) & a.not_equal(1) & b.not_equal(1)):
                builder.fail(a, b)
            builder.pointer(self.output, [axis]).store(select(a.equals(1), b, a))


@dataclass(frozen=True)
class FillRange(Kernel):
    """Fills a range by repeated addition, so that floats round as TFLite's do."""

    start: View
    step: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        number = builder.variable(builder.pointer(self.start).load())
        step = builder.pointer(self.step).load()
        with builder.loop(0, builder.size(self.output.shape[0])) as place:
            builder.pointer(self.output, [place]).store(number.value)
            number.value += step


def _philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Returns one block of the Philox 4×32 counter-based generator."""

    def halves(word: Value, multiplier: int) -> tuple[Value, Value]:
        wide = word.to(U64) * multiplier
        return (wide >> 32).to(U32), wide.to(U32)

    a, b, c, d = counter
    for _ in range(PHILOX_ROUNDS):
        (a_high, a_low), (c_high, c_low) = map(halves, (a, c), PHILOX_MULTIPLIERS)
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


@dataclass(frozen=True)
class RandomUniform(Kernel):
    seed: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        seeds = [builder.pointer(self.seed, [n]).load().to(I64) for n in (0, 1)]
        words = [(seed >> shift).to(U32) for seed in seeds for shift in (0, 32)]
        scrambled = _philox(words, [builder.constant(U32, word) for word in SEED_KEY])
        total = builder.index(builder.size(self.output.shape[0]))
        with builder.loop(0, total, 4) as first:
            counter = (builder.index(first) >> 2).to(U32), builder.constant(U32, 0), *scrambled[2:]
            for n, bits in enumerate(_philox(counter, scrambled[:2])):
                fraction = ((bits & 0x7FFFFF) | _BITS_OF_ONE).bitcast(F32) - 1.0
                with builder.when(total > first + n):
                    builder.pointer(self.output, [first + n]).store(fraction)
