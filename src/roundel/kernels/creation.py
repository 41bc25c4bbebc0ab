"""Kernels that make numbers: lengths, evenly spaced ones and random ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Shape
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.view import View, static
from roundel.lang import F32, I64, U32, U64, Value, select
from roundel.ops.math.random import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, SEED_KEY

_BITS_OF_ONE = 0x3F800000


@dataclass(frozen=True)
class WriteLengths(Kernel):
    lengths: Shape
    output: View

    def emit(self, frame: Frame) -> None:
        for place, dim in enumerate(self.lengths):
            length = frame.index(frame.size(dim)).to(self.output.element)
            (frame.pointer(self.output) + place).store(length)


@dataclass(frozen=True)
class BroadcastLengths(Kernel):
    """Fails with two lengths that do not broadcast."""

    a: View
    b: View
    output: View

    def emit(self, frame: Frame) -> None:
        rank = static(self.output.shape[0])
        with frame.loop(0, rank) as axis:
            lengths = []
            for shape in (self.a, self.b):
                length = frame.variable(frame.constant(shape.element, 1))
                place = frame.index(axis) - (rank - static(shape.shape[0]))
                with frame.when(place >= 0):
                    length.value = frame.pointer(shape, [place]).load()
                lengths.append(length.value)
            a, b = lengths
            with frame.when(a.differs(b) & a.differs(1) & b.differs(1)):
                frame.fail(a, b)
            frame.pointer(self.output, [axis]).store(select(a.equals(1), b, a))


@dataclass(frozen=True)
class Count(Kernel):
    """Adds the step again and again, so that floats round as TFLite's do."""

    start: View
    step: View
    output: View

    def emit(self, frame: Frame) -> None:
        number = frame.variable(frame.pointer(self.start).load())
        step = frame.pointer(self.step).load()
        with frame.loop(0, frame.size(self.output.shape[0])) as place:
            frame.pointer(self.output, [place]).store(number.value)
            number.value += step


def _philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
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

    def emit(self, frame: Frame) -> None:
        seeds = [frame.pointer(self.seed, [n]).load().to(I64) for n in (0, 1)]
        words = [(seed >> shift).to(U32) for seed in seeds for shift in (0, 32)]
        scrambled = _philox(words, [frame.constant(U32, word) for word in SEED_KEY])
        total = frame.index(frame.size(self.output.shape[0]))
        with frame.loop(0, total, 4) as first:
            counter = (frame.index(first) >> 2).to(U32), frame.constant(U32, 0), *scrambled[2:]
            for n, bits in enumerate(_philox(counter, scrambled[:2])):
                fraction = ((bits & 0x7FFFFF) | _BITS_OF_ONE).bits_as(F32) - 1.0
                with frame.when(total > first + n):
                    frame.pointer(self.output, [first + n]).store(fraction)
