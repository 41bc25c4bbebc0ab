"""Defines the microkernels that take the dot product of a GGML weight block and an int8 block.

Each lane is one output channel, and a few bytes of each channel are interleaved. A channel's 32
codes lie in a plane of 2, 4 or 8 bits, and any further bits in a second plane. The fields of a byte
are evenly spaced among the 32: as in `q4_0`, a high nibble is the weight 16 places after the low.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from roundel.ir import DType
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.candidates import Candidates
from roundel.kernels.kernel import KernelBuilder
from roundel.lang import I8, I16, I32, U8, U32, Index, Pointer, Value
from roundel.lang.targets import Isa

#: A register tile, as [row][vector of the panel].
Accumulators = list[list[Value]]
#: Loads a run of each channel's bytes, given its place among them, for each vector of the panel.
Loader = Callable[[Index], list[Value]]

WHOLE_BLOCK = range(GGML_BLOCK)


@dataclass(frozen=True)
class GgmlMicrokernel:
    """The microkernel on the target's four-byte dot product."""

    isa: Isa
    bits: int
    #: The value of each four-bit code, if they are not evenly spaced.
    levels: tuple[int, ...] = ()

    #: The bytes of one channel that lie together.
    run: ClassVar[int] = 4
    input_type: ClassVar[DType] = DType.INT8

    @property
    def planes(self) -> tuple[int, int]:
        """The bits of a code that lie in the first plane, and in the second."""
        low = 1 << (self.bits.bit_length() - 1)
        return low, self.bits - low

    @property
    def is_narrow(self) -> bool:
        """Whether 16 of its products sum in 16 bits."""
        return self.bits <= 4 and not self.levels

    @property
    def weight_offset(self) -> int:
        """The stored weight minus its value."""
        if self.bits < 8 and not self.levels:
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
    def width(self) -> int:
        """The channels in a panel."""
        return self.vectors * self.isa.lanes

    @property
    def rows(self) -> int:
        """The rows in a tile. The float accumulators may spill, as they change once per block."""
        if self.vectors == 1:
            return 8
        return 4 if self.isa.lanes > 1 else 2

    def block_dot(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        span: range = WHOLE_BLOCK,
    ) -> Accumulators:
        """Returns `initial` plus the int32 dot products of a block, or of one half of it."""
        accumulators = [list(map(builder.variable, row)) for row in initial]
        size, plane_bytes = self.run * self.isa.lanes, GGML_BLOCK * self.planes[0] // 8

        def load(byte: Index) -> list[Value]:
            first = codes + byte * self.width
            return [self._load(first + n * size) for n in range(len(initial[0]))]

        # Given a whole block at once, LLVM loads more ahead than the registers hold.
        is_whole = self.isa.lanes > 1 and (self.vectors == 1 or len(rows) == 1)
        unroll = plane_bytes if is_whole else self.run
        with nullcontext(0) if is_whole else builder.loop(0, plane_bytes, unroll) as first:
            for step, field in product(range(0, unroll, self.run), span[::plane_bytes]):
                weights = self._weights(self.codes(load, first + step, field))
                for row_accumulators, row in zip(accumulators, rows, strict=True):
                    x = self._input(row + first + step + field)
                    for accumulator, weight in zip(row_accumulators, weights, strict=True):
                        accumulator.value = self._accumulate(accumulator.value, weight, x)
        return [[accumulator.value for accumulator in row] for row in accumulators]

    def codes(self, load: Loader, weight: Index, field: int | None = None) -> list[Value]:
        """Unpacks the codes of a run of weights.

        With `field`, which is a multiple of the first plane's bytes, `weight` counts from there.
        """
        low_bits, high_bits = self.planes
        low_bytes, high_bytes = (GGML_BLOCK * bits // 8 for bits in self.planes)
        if field is None:
            low = _field(load(weight % low_bytes), weight // low_bytes, low_bits)
        else:
            low, weight = _field(load(weight), field // low_bytes, low_bits), weight + field
        if not high_bits:
            return low
        high = _field(load(low_bytes + weight % high_bytes), weight // high_bytes, high_bits)
        return [a | b << low_bits for a, b in zip(low, high, strict=True)]

    def _load(self, place: Pointer) -> Value:
        return place.to(U32).load(self.isa.lanes)

    def _weights(self, codes: list[Value]) -> list[Value]:
        """Returns the operands that `_accumulate` takes for these codes."""
        if not self.levels:
            return codes
        entries = [(level + self.weight_offset) % 256 for level in self.levels]
        return [self.isa.pick_bytes(entries, vector.bitcast(U8)) for vector in codes]

    def _input(self, place: Pointer) -> Value:
        return place.to(I32).load().splat(self.isa.lanes)

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        # The weights take the place of the operand that may have to be unsigned.
        assert self.isa.dot_input
        return self.isa.dot(accumulators, weights.bitcast(self.isa.dot_input), x.bitcast(I8))


def _field(stored: list[Value], number: Index, bits: int) -> list[Value]:
    """Extracts one field of each byte. A uint32 lane holds four bytes, and any other lane one."""
    if bits == 8:
        return stored
    element = stored[0].type.scalar
    mask = (2**bits - 1) * (0x01010101 if element == U32 else 1)
    shift = number * bits if isinstance(number, int) else number.to(element) * bits
    return [vector >> shift & mask for vector in stored]


class GgmlNibbleMicrokernel(GgmlMicrokernel):
    """For up to 4 bits without VNNI. The products are so small that a block sums in 16 bits."""

    def block_dot(
        self,
        builder: KernelBuilder,
        codes: Pointer,
        rows: Sequence[Pointer],
        initial: Accumulators,
        span: range = WHOLE_BLOCK,
    ) -> Accumulators:
        zeros, ones = (builder.constant(I16.of(2 * self.isa.lanes), n) for n in (0, 1))
        empty = [[zeros] * len(row) for row in initial]
        halves = super().block_dot(builder, codes, rows, empty, span)
        return [
            [self.isa.pair_dot(start, half, ones) for start, half in zip(*both, strict=True)]
            for both in zip(initial, halves, strict=True)
        ]

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return self.isa.small_pair_dot(accumulators, weights.bitcast(U8), x.bitcast(I8))


class GgmlPairMicrokernel(GgmlMicrokernel):
    """For 5 or 6 bits without VNNI. Pairs of products fit 16 bits, and are widened at once."""

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        zeros, ones = (x.builder.constant(I16.of(2 * self.isa.lanes), n) for n in (0, 1))
        pairs = self.isa.small_pair_dot(zeros, weights.bitcast(U8), x.bitcast(I8))
        return self.isa.pair_dot(accumulators, pairs, ones)


class GgmlInt16Microkernel(GgmlMicrokernel):
    """For 8-bit values without VNNI. They are widened to int16, since VPMADDUBSW could saturate."""

    run = 2
    input_type = DType.INT16

    def _load(self, place: Pointer) -> Value:
        return place.to(U8).load(self.run * self.isa.lanes)

    def _weights(self, codes: list[Value]) -> list[Value]:
        return [vector.bitcast(I8).to(I16) for vector in super()._weights(codes)]

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return self.isa.pair_dot(accumulators, x.bitcast(I16), weights)


class GgmlGenericMicrokernel(GgmlMicrokernel):
    """The portable form, which widens and multiplies one byte at a time."""

    run = 1

    def _load(self, place: Pointer) -> Value:
        return place.to(I8 if self.bits == 8 else U8).load(self.isa.lanes).to(I32)

    def _weights(self, codes: list[Value]) -> list[Value]:
        if not self.levels:
            return codes
        table = codes[0].builder.table(I32, self.levels)
        return [self.isa.look_up(table, vector) for vector in codes]

    def _input(self, place: Pointer) -> Value:
        return place.load().to(I32)

    def _accumulate(self, accumulators: Value, weights: Value, x: Value) -> Value:
        return accumulators + weights * x


#: A candidate takes the fields of a `GgmlMicrokernel`, and may decline by returning None.
GGML_MICROKERNELS: Candidates[Callable[..., GgmlMicrokernel | None]] = Candidates()
GGML_MICROKERNELS.register(priority=0)(GgmlGenericMicrokernel)
GGML_MICROKERNELS.register(priority=15, isa=lambda isa: isa.dot_input is not None)(GgmlMicrokernel)


@GGML_MICROKERNELS.register(priority=10, isa=lambda isa: isa.has_int16_dot)
def _by_int16_dot(isa: Isa, bits: int, levels: tuple[int, ...] = ()) -> GgmlMicrokernel:
    if bits == 8 or levels:
        return GgmlInt16Microkernel(isa, bits, levels)
    return GgmlNibbleMicrokernel(isa, bits) if bits <= 4 else GgmlPairMicrokernel(isa, bits)
