"""Implements the float, int16 and int8 GEMM microkernels for Arm NEON.

They multiply by lane: one load fetches a pixel's inputs for several K steps, and each step takes
one lane of it, so no broadcast is executed. Instructions are emitted in the order that needs the
fewest registers. For in-order cores, the loads of weights are software-pipelined.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np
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
from roundel.lang.pipelining import software_pipeline
from roundel.lang.pointers import Pointer
from roundel.lang.shuffles import concatenate
from roundel.lang.targets import Isa
from roundel.lang.targets.arm import halves, instruction, is_neon, pair_sums, widening_multiply
from roundel.lang.types import I8, I16, I32, I64, Type
from roundel.lang.values import Value

#: Fewer cannot fill four pipes that each take two cycles to update the same accumulator again.
_MIN_ACCUMULATORS = 8
#: A smaller tile has registers to spare, so LLVM's own schedule loads far enough ahead.
_MIN_PIPELINED_PIXELS = 4
#: A K step's weights, and the block of them to load.
_Place = tuple[Pointer, ChannelBlock]


class NeonByLaneMicrokernel(Microkernel):
    """The float32 microkernel, on FMLA by lane. Costs are counted in vector instructions."""

    span = 4
    #: The instructions in one step: per accumulator, and per pixel.
    instructions: ClassVar[tuple[float, float]] = 1, 0

    @property
    def stage_vectors(self) -> int:
        """How many vectors of weights are loaded together.

        A pair takes one LDP, or one widening. On Cortex-A55 single loads overlap arithmetic better.
        """
        is_for_a55 = self.isa.schedules_in_order and self.isa.dot_input
        return 1 if is_for_a55 and not self.prefers_int16 else 2

    def fits(self, pixels: int, blocks: int) -> bool:
        # Two stages' weights are live in a software pipeline.
        spare = self.stage_vectors * (2 if self.isa.schedules_in_order else 1)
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

    def load_stage(self, places: Sequence[_Place], *, padded: bool) -> list[Value]:
        """Loads one or two vectors of weights. Packed ones are adjacent, and LDP loads both."""
        return [self.load_weights(place, block, padded=padded) for place, block in places]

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
        order = list(product(range(len(weights)), range(len(blocks))))
        size = self.stage_vectors if len(inputs) >= _MIN_PIPELINED_PIXELS else 2
        stages = [order[first : first + size] for first in range(0, len(order), size)]
        loaded = [self.load_lanes(pixel, available) for pixel in inputs]

        def load(stage: Sequence[tuple[int, int]]) -> list[Value]:
            return self.load_stage([(weights[step], blocks[n]) for step, n in stage], padded=padded)

        def multiply(stage: Sequence[tuple[int, int]], vectors: Sequence[Value]) -> list[Value]:
            sums = []
            for (step, n), vector in zip(stage, vectors, strict=True):
                for row, pixel_inputs in zip(accumulators, loaded, strict=True):
                    broadcast = self.broadcast(pixel_inputs, step, blocks[n].lanes)
                    sums.append(self.accumulate(row[n].value, broadcast, vector))
                    row[n].value = sums[-1]
            return sums

        if self.isa.schedules_in_order and len(inputs) >= _MIN_PIPELINED_PIXELS:
            software_pipeline(stages, load, multiply)
        else:
            for stage in stages:
                multiply(stage, load(stage))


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

    def load_stage(self, places: Sequence[_Place], *, padded: bool) -> list[Value]:
        first, block = places[0]
        both = (first + block.start).load(4 * len(places)).to(I16)
        return halves(both) if len(places) == 2 else [both]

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
            vectors = [halves(self.load_weights(place, block, padded=padded)) for block in blocks]
            sums = []
            for pixel_accumulators, pairs in zip(accumulators, loaded, strict=True):
                # SMLAL2 reads the high halves of both operands.
                broadcast = [
                    halves(pairs.shuffle([2 * step + n] * 8).bitcast(I8))[n] for n in (0, 1)
                ]
                sums += _add_products(pixel_accumulators, broadcast, vectors)
            place.base.builder.schedule_barrier(*sums)


class NeonInt8RotatingMicrokernel(NeonInt8MullMicrokernel):
    """The same arithmetic on 16 bytes per step, with rotations in place of broadcasts.

    SMULL and SMLAL2 multiply a pixel's 16 inputs as they lie, which gives each of four channels
    its own two pairs of them. Rotating the inputs by one pair, three times, brings every pair to
    every channel. That takes three instructions where broadcasts take eight.
    """

    depth = 16
    span = 1
    instructions = 12, 3

    def fits(self, pixels: int, blocks: int) -> bool:
        # Each block has its weights and two pending products, beside each pixel's inputs.
        return pixels * (blocks + 1) + 3 * blocks <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        per_accumulator, per_pixel = self.instructions
        return pixels * (max(len(blocks), 2) * per_accumulator + per_pixel + 1) + 4 * len(blocks)

    def pack(self, steps: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Packs to [step, rotation, block, half, channel, 2], in the rotated order of the pairs."""
        by_channel = Microkernel.pack(self, steps).reshape(steps.shape[1], -1, 4, 8, 2)
        rotation, half, channel = np.ogrid[:4, :2, :4]
        rotated = by_channel[:, :, channel, (4 * half + channel + rotation) % 8]
        return rotated.swapaxes(1, 2).reshape(-1)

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
        loaded = [pixel.load(available, self.depth) for pixel in inputs]
        builder, (place,) = loaded[0].builder, weights
        own = len(blocks) - 1 if self.has_weight_offset else len(blocks)
        for rotation in range(4):
            numbers = [rotation * own + n for n in range(own)]
            # The weight offset's block is packed by itself, after all the others' rotations.
            numbers += [4 * own + rotation] if self.has_weight_offset else []
            vectors = [halves((place + 16 * number).load(16)) for number in numbers]
            sums = []
            for number, row in enumerate(accumulators):
                sums += _add_products(row, halves(loaded[number]), vectors)
                if rotation < 3:
                    loaded[number] = loaded[number].shuffle([(n + 2) % 16 for n in range(16)])
            builder.schedule_barrier(*sums)


def _add_products(
    accumulators: Sequence[Variable], inputs: Sequence[Value], weights: Sequence[Sequence[Value]]
) -> list[Value]:
    """Multiplies two halves of bytes by each block's, stage by stage, and returns the new sums."""
    products = [list(map(widening_multiply, both, inputs)) for both in weights]
    added = [first + second for first, second in products]
    sums = []
    for accumulator, halfwords in zip(accumulators, added, strict=True):
        sums.append(accumulator.value + pair_sums(halfwords))
        accumulator.value = sums[-1]
    return sums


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
def _sdot_or_smull(isa: Isa, shape: GemmShape) -> Microkernel:
    if isa.dot_input:
        return NeonInt8DotMicrokernel(isa)
    # Rotations save about a tenth, which a short last step can waste.
    is_rotated = 4 * ceil_div(shape.length, 16) < 1.1 * ceil_div(shape.length, 4)
    return NeonInt8RotatingMicrokernel(isa) if is_rotated else NeonInt8MullMicrokernel(isa)


@INT8_MICROKERNELS.register(priority=30, isa=with_feature("i8mm"))
def _smmla(isa: Isa, shape: GemmShape) -> Microkernel | None:
    # SMMLA does twice the work of SDOT, but its inputs must be interleaved and its sums separated.
    sdot_cost = shape.runs * ceil_div(shape.length, 4)
    smmla_cost = 1.15 * shape.runs * ceil_div(shape.length, 8) + 1
    return NeonI8mmMicrokernel(isa) if shape.pixels > 1 and smmla_cost < sdot_cost else None
