"""How each kind of target sums a block of GGML weights times a block of int8 inputs.

A lane is an output channel. Weights are stored as the file has them, but with the same few bytes
of each channel side by side. In `q4_0` the upper half of a byte is 16 entries further on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from roundel.ir import DType
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.candidates import Candidates
from roundel.kernels.kernel import KernelBuilder
from roundel.lang import I8, I16, I32, U8, U32, Pointer, Value
from roundel.lang.targets import Isa

#: For each row, a vector for each of the panel's.
Accumulators = list[list[Value]]


@dataclass(frozen=True)
class GgmlMicrokernel:
    """By the target's dot of four bytes."""

    isa: Isa
    bits: int

    #: The bytes of one channel that lie together.
    run: ClassVar[int] = 4
    input_type: ClassVar[DType] = DType.INT8

    @property
    def weight_offset(self) -> int:
        """How much greater a stored weight is than its value."""
        return 8 if self.bits == 4 else 128 * (self.isa.dot_input == U8)

    @property
    def _takes_inputs_from_memory(self) -> bool:
        """Whether the dot itself spreads an input over the lanes, so that none need be shared."""
        return self.isa.dot_input == U8 and self.isa.lanes == 16

    @property
    def vectors(self) -> int:
        """Those in a panel of channels."""
        return 1 if self._takes_inputs_from_memory else 2

    @property
    def rows(self) -> int:
        """Those in a tile. The float sums may spill, since they are met once in a block."""
        return 8 if self.vectors == 1 else 4 if self.isa.lanes > 1 else 2

    def sums(
        self, builder: KernelBuilder, codes: Pointer, rows: Sequence[Pointer], starts: Accumulators
    ) -> Accumulators:
        sums = [list(map(builder.variable, row)) for row in starts]
        size, count = self.run * self.isa.lanes, GGML_BLOCK * self.bits // 8 // self.run
        # Given a whole block at once, LLVM loads more ahead than the registers hold.
        is_whole = self.isa.lanes > 1 and (self.vectors == 1 or len(rows) == 1)
        turn = count if is_whole else 1
        with builder.loop(0, count, turn) as first:
            here, inputs = (
                codes + first * (size * self.vectors),
                [r + first * self.run for r in rows],
            )
            for step in range(turn):
                places = [here + (step * self.vectors + n) * size for n in range(len(sums[0]))]
                for further, weights in self._weights(places).items():
                    for totals, row in zip(sums, inputs, strict=True):
                        x = self._input(row + step * self.run + further)
                        for total, weight in zip(totals, weights, strict=True):
                            total.value = self._add(total.value, weight, x)
        return [[total.value for total in row] for row in sums]

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        """By how much further on the inputs are that they meet."""
        stored = [place.to(U32).load(self.isa.lanes) for place in places]
        return {0: stored} if self.bits == 8 else _halves(stored, 0x0F0F0F0F)

    def _input(self, place: Pointer) -> Value:
        return place.to(I32).load().splat(self.isa.lanes)

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        # The weights take the place of the operand that may have to be unsigned.
        assert self.isa.dot_input
        return self.isa.dot(sums, weights.bitcast(self.isa.dot_input), x.bitcast(I8))


def _halves(stored: Sequence[Value], low_bits: int) -> dict[int, list[Value]]:
    return {
        0: [codes & low_bits for codes in stored],
        GGML_BLOCK // 2: [(codes >> 4) & low_bits for codes in stored],
    }


class GgmlNibbleMicrokernel(GgmlMicrokernel):
    """Products with four bits are so small that a whole block's sums fit 16 bits."""

    def sums(
        self, builder: KernelBuilder, codes: Pointer, rows: Sequence[Pointer], starts: Accumulators
    ) -> Accumulators:
        zeros, ones = (builder.constant(I16.of(2 * self.isa.lanes), n) for n in (0, 1))
        halves = super().sums(builder, codes, rows, [[zeros] * len(row) for row in starts])
        return [
            [self.isa.pair_dot(start, half, ones) for start, half in zip(*both, strict=True)]
            for both in zip(starts, halves, strict=True)
        ]

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.isa.small_pair_dot(sums, weights.bitcast(U8), x.bitcast(I8))


class GgmlInt16Microkernel(GgmlMicrokernel):
    """Bytes are widened, where the only product of them could saturate."""

    run = 2
    input_type = DType.INT16

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        return {0: [place.to(I8).load(self.run * self.isa.lanes).to(I16) for place in places]}

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.isa.pair_dot(sums, x.bitcast(I16), weights)


class GgmlGenericMicrokernel(GgmlMicrokernel):
    """A byte at a time."""

    run = 1

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        byte = I8 if self.bits == 8 else U8
        stored = [place.to(byte).load(self.isa.lanes).to(I32) for place in places]
        return {0: stored} if self.bits == 8 else _halves(stored, 0x0F)

    def _input(self, place: Pointer) -> Value:
        return place.load().to(I32)

    def _add(self, sums: Value, weights: Value, x: Value) -> Value:
        return sums + weights * x


#: A candidate takes the `Isa` and the bits of a weight, and may decline by returning None.
GGML_MICROKERNELS: Candidates[Callable[..., GgmlMicrokernel | None]] = Candidates()
GGML_MICROKERNELS.register(priority=0)(GgmlGenericMicrokernel)
GGML_MICROKERNELS.register(priority=15, isa=lambda isa: isa.dot_input is not None)(GgmlMicrokernel)


@GGML_MICROKERNELS.register(priority=10, isa=lambda isa: isa.has_int16_dot)
def _by_int16_dot(isa: Isa, bits: int) -> GgmlMicrokernel:
    return GgmlNibbleMicrokernel(isa, bits) if bits == 4 else GgmlInt16Microkernel(isa, bits)
