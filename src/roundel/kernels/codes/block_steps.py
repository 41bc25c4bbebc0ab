"""How each kind of target sums a block of GGML weights times a block of int8 inputs.

A lane is an output channel. Weights are stored as the file has them, but with the same few bytes
of each channel side by side. In `q4_0` the upper half of a byte is 16 entries further on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from roundel.ir import DType
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.kernel import Frame
from roundel.lang import I8, I16, I32, U8, U32, Pointer, Value
from roundel.lang.targets import Target

_HALF = GGML_BLOCK // 2
_LOW_NIBBLES = 0x0F0F0F0F

#: For each row, a vector for each of the panel's.
Sums = list[list[Value]]


@dataclass(frozen=True)
class BlockSteps:
    """By the target's dot of four bytes."""

    target: Target
    bits: int

    #: The bytes of one channel that lie together.
    run: ClassVar[int] = 4
    input_type: ClassVar[DType] = DType.INT8

    @property
    def weight_offset(self) -> int:
        """How much greater a stored weight is than its value."""
        return 8 if self.bits == 4 else 128 * (self.target.dot_input == U8)

    def sums(
        self, frame: Frame, codes: Pointer, vectors: int, rows: Sequence[Pointer], starts: Sums
    ) -> Sums:
        sums = [list(row) for row in starts]
        for entry, weights in self._weights(codes, vectors):
            for totals, row in zip(sums, rows, strict=True):
                x = (row + entry).to(I32).load().splat(self.target.lanes)
                totals[:] = map(self._add, totals, weights, [x] * len(totals))
        return sums

    def _weights(self, codes: Pointer, vectors: int) -> Iterator[tuple[int, list[Value]]]:
        """The first input that each step meets, and its weights."""
        lanes, words = self.target.lanes, codes.to(U32)
        for step in range(self.bits):
            stored = [(words + (step * vectors + n) * lanes).load(lanes) for n in range(vectors)]
            if self.bits == 8:
                yield 4 * step, stored
            else:
                yield 4 * step, [word & _LOW_NIBBLES for word in stored]
                yield 4 * step + _HALF, [(word >> 4) & _LOW_NIBBLES for word in stored]

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        # The weights take the place of the operand that may have to be unsigned.
        assert self.target.dot_input
        return self.target.dot(sums, weights.bits_as(self.target.dot_input), x.bits_as(I8))


class NibbleSteps(BlockSteps):
    """Products with four bits are so small that a whole block's sums fit 16 bits."""

    def sums(
        self, frame: Frame, codes: Pointer, vectors: int, rows: Sequence[Pointer], starts: Sums
    ) -> Sums:
        zeros, ones = (frame.constant(I16.of(2 * self.target.lanes), n) for n in (0, 1))
        halves = super().sums(frame, codes, vectors, rows, [[zeros] * len(row) for row in starts])
        return [
            [self.target.pair_dot(start, half, ones) for start, half in zip(*both, strict=True)]
            for both in zip(starts, halves, strict=True)
        ]

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.target.small_pair_dot(sums, weights.bits_as(U8), x.bits_as(I8))


class WordSteps(BlockSteps):
    """Bytes are widened, where the only product of them could saturate."""

    run = 2
    input_type = DType.INT16

    def _weights(self, codes: Pointer, vectors: int) -> Iterator[tuple[int, list[Value]]]:
        size, signed = self.run * self.target.lanes, codes.to(I8)
        for step in range(GGML_BLOCK // self.run):
            places = (signed + (step * vectors + n) * size for n in range(vectors))
            yield self.run * step, [place.load(size).to(I16) for place in places]

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.target.pair_dot(sums, x.bits_as(I16), weights)


class PlainSteps(BlockSteps):
    """A byte at a time, in a loop."""

    run = 1

    def sums(
        self, frame: Frame, codes: Pointer, vectors: int, rows: Sequence[Pointer], starts: Sums
    ) -> Sums:
        lanes, sums = self.target.lanes, [list(map(frame.variable, row)) for row in starts]
        with frame.loop(0, GGML_BLOCK * self.bits // 8) as entry:
            here = codes.to(I8 if self.bits == 8 else U8) + entry * (vectors * lanes)
            stored = [(here + n * lanes).load(lanes).to(I32) for n in range(vectors)]
            parts = {0: stored}
            if self.bits == 4:
                parts = {0: [byte & 15 for byte in stored], _HALF: [byte >> 4 for byte in stored]}
            for further, weights in parts.items():
                for totals, row in zip(sums, rows, strict=True):
                    x = (row + entry + further).load().to(I32)
                    for total, weight in zip(totals, weights, strict=False):
                        total.value += weight * x
        return [[total.value for total in row] for row in sums]


def steps_for(target: Target, bits: int) -> BlockSteps:
    if target.dot_input:
        return BlockSteps(target, bits)
    if target.multiplies_words:
        return (NibbleSteps if bits == 4 else WordSteps)(target, bits)
    return PlainSteps(target, bits)
