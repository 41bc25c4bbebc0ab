"""Defines the microkernels that take the dot product of a GGML weight block and an int8 block.

Each lane is one output channel. Weights keep the file's encoding, with a few bytes of each channel
interleaved. In `q4_0`, a byte's high nibble is the weight 16 places after its low one. With two
bits, likewise, the four weights in a byte are 8 places apart.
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

#: A register tile, as [row][vector of the panel].
Accumulators = list[list[Value]]


@dataclass(frozen=True)
class GgmlMicrokernel:
    """The microkernel on the target's four-byte dot product."""

    isa: Isa
    bits: int

    #: The bytes of one channel that lie together.
    run: ClassVar[int] = 4
    input_type: ClassVar[DType] = DType.INT8

    @property
    def weight_offset(self) -> int:
        """The stored weight minus its value."""
        if self.bits < 8:
            return 1 << (self.bits - 1)
        return 128 if self.isa.dot_input == U8 else 0

    @property
    def _takes_inputs_from_memory(self) -> bool:
        """Whether the dot broadcasts an input from memory, so that reusing one saves nothing."""
        return self.isa.dot_input == U8 and self.isa.lanes == 16

    @property
    def vectors(self) -> int:
        """The vectors of channels in a panel."""
        return 1 if self._takes_inputs_from_memory else 2

    @property
    def rows(self) -> int:
        """The rows in a tile. The float accumulators may spill, as they change once per block."""
        return 8 if self.vectors == 1 else 4 if self.isa.lanes > 1 else 2

    def block_dot(
        self, builder: KernelBuilder, codes: Pointer, rows: Sequence[Pointer], initial: Accumulators
    ) -> Accumulators:
        """Returns `initial` plus one block's int32 dot products, for every row and channel."""
        accumulators = [list(map(builder.variable, row)) for row in initial]
        size, count = self.run * self.isa.lanes, GGML_BLOCK * self.bits // 8 // self.run
        # Given a whole block at once, LLVM loads more ahead than the registers hold.
        is_whole = self.isa.lanes > 1 and (self.vectors == 1 or len(rows) == 1)
        unroll = count if is_whole else 1
        with builder.loop(0, count, unroll) as first:
            here, inputs = (
                codes + first * (size * self.vectors),
                [r + first * self.run for r in rows],
            )
            for step in range(unroll):
                places = [
                    here + (step * self.vectors + n) * size for n in range(len(accumulators[0]))
                ]
                for input_offset, weights in self._weights(places).items():
                    for row_accumulators, row in zip(accumulators, inputs, strict=True):
                        x = self._input(row + step * self.run + input_offset)
                        for accumulator, weight in zip(row_accumulators, weights, strict=True):
                            accumulator.value = self._accumulate(accumulator.value, weight, x)
        return [[accumulator.value for accumulator in row] for row in accumulators]

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        """Unpacks one step's weights, keyed by the offset of the inputs that they multiply."""
        stored = [place.to(U32).load(self.isa.lanes) for place in places]
        return _fields(stored, self.bits, 0x01010101)

    def _input(self, place: Pointer) -> Value:
        return place.to(I32).load().splat(self.isa.lanes)

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        # The weights take the place of the operand that may have to be unsigned.
        assert self.isa.dot_input
        return self.isa.dot(accumulators, weights.bitcast(self.isa.dot_input), x.bitcast(I8))


def _fields(stored: Sequence[Value], bits: int, ones: int) -> dict[int, list[Value]]:
    """Splits each byte into its weights. `ones` has a 1 in each byte of a lane."""
    if bits == 8:
        return {0: list(stored)}
    mask = ones * (2**bits - 1)
    return {
        GGML_BLOCK * shift // 8: [(codes >> shift if shift else codes) & mask for codes in stored]
        for shift in range(0, 8, bits)
    }


class GgmlNibbleMicrokernel(GgmlMicrokernel):
    """For 2 or 4 bits without VNNI. The products are so small that a block sums in 16 bits."""

    def block_dot(
        self, builder: KernelBuilder, codes: Pointer, rows: Sequence[Pointer], initial: Accumulators
    ) -> Accumulators:
        zeros, ones = (builder.constant(I16.of(2 * self.isa.lanes), n) for n in (0, 1))
        halves = super().block_dot(builder, codes, rows, [[zeros] * len(row) for row in initial])
        return [
            [self.isa.pair_dot(start, half, ones) for start, half in zip(*both, strict=True)]
            for both in zip(initial, halves, strict=True)
        ]

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return self.isa.small_pair_dot(accumulators, weights.bitcast(U8), x.bitcast(I8))


class GgmlInt16Microkernel(GgmlMicrokernel):
    """For `q8_0` without VNNI. Bytes are widened to int16, since VPMADDUBSW could saturate."""

    run = 2
    input_type = DType.INT16

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        return {0: [place.to(I8).load(self.run * self.isa.lanes).to(I16) for place in places]}

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return self.isa.pair_dot(accumulators, x.bitcast(I16), weights)


class GgmlGenericMicrokernel(GgmlMicrokernel):
    """The portable form, which widens and multiplies one byte at a time."""

    run = 1

    def _weights(self, places: Sequence[Pointer]) -> dict[int, list[Value]]:
        byte = I8 if self.bits == 8 else U8
        stored = [place.to(byte).load(self.isa.lanes).to(I32) for place in places]
        return _fields(stored, self.bits, 1)

    def _input(self, place: Pointer) -> Value:
        return place.load().to(I32)

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return accumulators + weights * x


#: A candidate takes the `Isa` and the bits of a weight, and may decline by returning None.
GGML_MICROKERNELS: Candidates[Callable[..., GgmlMicrokernel | None]] = Candidates()
GGML_MICROKERNELS.register(priority=0)(GgmlGenericMicrokernel)
GGML_MICROKERNELS.register(priority=15, isa=lambda isa: isa.dot_input is not None)(GgmlMicrokernel)


@GGML_MICROKERNELS.register(priority=10, isa=lambda isa: isa.has_int16_dot)
def _by_int16_dot(isa: Isa, bits: int) -> GgmlMicrokernel:
    return GgmlNibbleMicrokernel(isa, bits) if bits < 8 else GgmlInt16Microkernel(isa, bits)
