"""Implements the float, int16 and int8 GEMM microkernels for Arm NEON.

They multiply by lane: one load fetches a pixel's inputs for several K steps, and each step takes
one lane of it, so no broadcast is executed. Instructions are emitted in the order that needs the
fewest registers.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy.typing as npt

from roundel.ir.dims import ceil_div
from roundel.kernels.candidates import with_feature
from roundel.kernels.gemm.microkernels.base import (
    Accumulators,
    ChannelBlock,
    Microkernel,
    blocks_of,
)
from roundel.kernels.gemm.microkernels.selection import (
    FLOAT_MICROKERNELS,
    INT8_MICROKERNELS,
    INT16_MICROKERNELS,
    GemmShape,
)
from roundel.lang.builder import Variable
from roundel.lang.pointers import Pointer
from roundel.lang.shuffles import concatenate
from roundel.lang.targets import Isa
from roundel.lang.targets.arm import halves, instruction, is_neon, pair_sums, widening_multiply
from roundel.lang.types import I8, I16, I32, I64, Type
from roundel.lang.values import Value

#: Fewer cannot fill four pipes that each take two cycles to update the same accumulator again.
_MIN_ACCUMULATORS = 8


class NeonByLaneMicrokernel(Microkernel):
    """The float32 microkernel, on FMLA by lane. Costs are counted in vector instructions."""

    span = 4
    #: The instructions in one step: per accumulator, and per pixel.
    instructions: ClassVar[tuple[float, float]] = 1, 0

    def fits(self, pixels: int, blocks: int) -> bool:
        # A pair of weights, or two pairs under LLVM's default, in-order schedule, which loads
        # ahead. The targets with SDOT are tuned for an out-of-order core instead.
        spare = 2 if self.isa.tuning else 4
        return pixels * (blocks + 1) + spare <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        per_accumulator, per_pixel = self.instructions
        loads = len(blocks) + pixels / self.span
        computing = pixels * (len(blocks) * per_accumulator + per_pixel)
        return max(computing, 1.5 * loads, _MIN_ACCUMULATORS) + loads / 3

    def load_lanes(self, inputs: Pointer, available: int) -> Value:
        """Loads a pixel's inputs, with one lane for each K step."""
        return inputs.load(available)

    def broadcast(self, loaded: Value, step: int, lanes: int) -> Value:
        return loaded.shuffle([step] * lanes)

    def load_pair(
        self, weights: Pointer, blocks: Sequence[ChannelBlock], *, padded: bool
    ) -> list[Value]:
        return [self.load_weights(weights, block, padded=padded) for block in blocks]

    def emit_steps(
        self,
        accumulators: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        loaded = [self.load_lanes(pixel, available) for pixel in inputs]
        for step, place in enumerate(weights):
            for first in range(0, len(blocks), 2):
                pair = blocks[first : first + 2]
                vectors = self.load_pair(place, pair, padded=padded)
                for pixel_accumulators, pixel_inputs in zip(accumulators, loaded, strict=True):
                    for accumulator, block, vector in zip(
                        pixel_accumulators[first:], pair, vectors, strict=False
                    ):
                        broadcast = self.broadcast(pixel_inputs, step, block.lanes)
                        accumulator.value = self.accumulate(accumulator.value, broadcast, vector)


class _PackedNeonMicrokernel(NeonByLaneMicrokernel):
    """The base of the integer microkernels, whose weights are packed and have no zero point."""

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, 4, min_lanes=4)

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return (weights + self.depth * block.start).load(self.depth * block.lanes)


class NeonInt16Microkernel(_PackedNeonMicrokernel):
    """The int16 microkernel, on SMLAL by lane. Bytes widen as they load."""

    span = 8
    prefers_int16 = True

    def load_lanes(self, inputs: Pointer, available: int) -> Value:
        return inputs.load(available).to(I16)

    def load_pair(
        self, weights: Pointer, blocks: Sequence[ChannelBlock], *, padded: bool
    ) -> list[Value]:
        both = (weights + blocks[0].start).load(4 * len(blocks)).to(I16)
        return halves(both) if len(blocks) == 2 else [both]

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        return accumulators + widening_multiply(weights, inputs)


class NeonInt8DotMicrokernel(_PackedNeonMicrokernel):
    """The int8 GEMM microkernel on SDOT by lane, which takes four bytes per step."""

    depth = 4

    @property
    def input_type(self) -> Type | None:
        return I8

    def load_lanes(self, inputs: Pointer, available: int) -> Value:
        return inputs.load(available, max(available, self.depth)).bitcast(I32)

    def accumulate(self, accumulators: Value, inputs: Value, weights: Value) -> Value:
        return self.isa.dot(accumulators, weights, inputs.bitcast(I8))


class NeonInt8MullMicrokernel(NeonInt8DotMicrokernel):
    """The int8 GEMM microkernel for cores without SDOT, on SMULL, SMLAL and SADALP.

    Two products are added in 16 bits before they widen, which is exact if no weight is -128.
    """

    min_weight = -127
    instructions = 3, 2

    def fits(self, pixels: int, blocks: int) -> bool:
        # All of a step's weights are live, beside the broadcast inputs and pending products.
        return pixels * (blocks + 1) + 3 * blocks + 2 <= self.isa.registers

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Packs the first two weights of a vector's four channels, and then their last two."""
        return super().pack(steps).reshape(-1, 4, 2, 2).transpose(0, 2, 1, 3).reshape(-1)

    def emit_steps(
        self,
        accumulators: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        loaded = [self.load_lanes(pixel, available).bitcast(I16) for pixel in inputs]
        for step, place in enumerate(weights):
            vectors = [[(place + 4 * b.start + n).load(8) for n in (0, 8)] for b in blocks]
            for pixel_accumulators, pairs in zip(accumulators, loaded, strict=True):
                broadcast = [pairs.shuffle([2 * step + n] * 4).bitcast(I8) for n in (0, 1)]
                # Stage by stage, for cores that run in order.
                products = [list(map(widening_multiply, both, broadcast)) for both in vectors]
                added = [first + second for first, second in products]
                for accumulator, halfwords in zip(pixel_accumulators, added, strict=True):
                    accumulator.value += pair_sums(halfwords)


class NeonI8mmMicrokernel(NeonInt8DotMicrokernel):
    """The int8 GEMM microkernel on SMMLA, which takes eight bytes per step.

    Each accumulator is a 2×2 matrix: two channels by two pixels.
    """

    depth = 8
    span = 2
    instructions = 1, 0.5

    def fits(self, pixels: int, blocks: int) -> bool:
        return super().fits(pixels + pixels % 2, blocks)

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        pixels += pixels % 2
        loads = 2 * len(blocks) + pixels / self.span
        computing = pixels * (len(blocks) + self.instructions[1])
        return max(computing, 1.5 * loads, _MIN_ACCUMULATORS) + loads / 3

    def init_accumulators(self, initial: Sequence[Value], pixels: int) -> list[list[Variable]]:
        """Gives row 2n the first two channels of each block, for both pixels of pair n.

        Row 2n + 1 gets the last two channels.
        """
        doubled = [[start.shuffle([n, n, n + 1, n + 1]) for start in initial] for n in (0, 2)]
        variable = initial[0].builder.variable
        return [list(map(variable, doubled[n % 2])) for n in range(pixels + pixels % 2)]

    def pixel_results(self, accumulators: Accumulators, pixel: int) -> list[Value]:
        first, second = accumulators[pixel - pixel % 2 :][:2]
        return [smmla_row(a.value, b.value, pixel % 2) for a, b in zip(first, second, strict=True)]

    def emit_steps(
        self,
        accumulators: Accumulators,
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        *,
        available: int,
        padded: bool,
    ) -> None:
        paired = [interleave_rows(inputs[n : n + 2], available) for n in range(0, len(inputs), 2)]
        for step, place in enumerate(weights):
            for number, block in enumerate(blocks):
                both = [(place + self.depth * block.start + 16 * n).load(16) for n in (0, 1)]
                for row, pixel_accumulators in enumerate(accumulators):
                    accumulator, rows = pixel_accumulators[number], paired[row // 2][step]
                    accumulator.value = smmla(accumulator.value, both[row % 2], rows)


def smmla_row(first: Value, second: Value, row: int) -> Value:
    """Extracts one row's four channels from two of SMMLA's 2×2 accumulators."""
    return first.shuffle(range(row, 8, 2), second)


def interleave_rows(rows: Sequence[Pointer], available: int) -> list[Value]:
    """Loads SMMLA's input for up to two steps: eight bytes of each row. A lone row is doubled."""
    loaded = [row.load(available, max(available, 8)) for row in rows]
    if available <= 8:
        return [concatenate([loaded[0], loaded[-1]])]
    first, second = loaded[0].bitcast(I64), loaded[-1].bitcast(I64)
    # The high halves come first, so that the low ones can be joined in place.
    high, low = (first.shuffle([half, 2 + half], second).bitcast(I8) for half in (1, 0))
    return [low, high]


def smmla(accumulators: Value, weights: Value, rows: Value) -> Value:
    return instruction(
        "smmla.v4i32.v16i8", "vmmlaq_s32", accumulators.type, accumulators, weights, rows
    )


FLOAT_MICROKERNELS.register(priority=20, isa=is_neon)(NeonByLaneMicrokernel)
INT16_MICROKERNELS.register(priority=20, isa=is_neon)(NeonInt16Microkernel)


@INT8_MICROKERNELS.register(priority=20, isa=is_neon)
def _sdot_or_smull(isa: Isa, _: GemmShape) -> Microkernel:
    return NeonInt8DotMicrokernel(isa) if isa.dot_input else NeonInt8MullMicrokernel(isa)


@INT8_MICROKERNELS.register(priority=30, isa=with_feature("i8mm"))
def _smmla(isa: Isa, shape: GemmShape) -> Microkernel | None:
    # SMMLA does twice the work of SDOT, but its inputs must be interleaved and its sums separated.
    sdot_cost = shape.runs * ceil_div(shape.length, 4)
    smmla_cost = 1.15 * shape.runs * ceil_div(shape.length, 8) + 1
    return NeonI8mmMicrokernel(isa) if shape.pixels > 1 and smmla_cost < sdot_cost else None
