"""Implements the GEMM microkernels for in-order cores: scalar ones, and Helium's for floats.

Their cost is a count of instructions, so the tile is as large as the registers allow and the K loop
is unrolled. Left alone, a C compiler would then load far ahead and reassociate the sums, which
spills the tile. A barrier after each few multiplications holds it to the order written here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array
from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.kernels.gemm.microkernels.selection import (
    FLOAT_MICROKERNELS,
    INT8_MICROKERNELS,
    INT16_MICROKERNELS,
    GemmShape,
)
from roundel.kernels.view import UNSIGNED_OFFSET
from roundel.lang import F32, I32, U8, Pointer, Value, Variable
from roundel.lang.targets import Isa
from roundel.lang.targets.cortex_m import Armv6M, Helium
from roundel.lang.targets.dsp import Dsp
from roundel.lang.targets.microcontroller import Microcontroller

#: Two pointers advance, and the loop compares and branches.
_LOOP_INSTRUCTIONS = 3
#: A tile of one pixel loads this many floats at a time.
_STREAMED_FLOATS = 8
#: More accumulators would fit the FPU, but gain little for their code.
_MAX_FLOAT_TILE = 20


@dataclass(frozen=True)
class ScalarMicrokernel(Microkernel):
    """Multiplies integers. It holds a step's weights, or with one pixel its input."""

    span = 4
    max_blocks = 16
    is_in_order = True

    def fits(self, pixels: int, blocks: int) -> bool:
        # Without a multiply-accumulate, a product takes one more register.
        operands = (blocks if pixels > 1 else 0) + (1 if isinstance(self.isa, Dsp) else 2)
        return pixels * blocks + max(operands, 2) <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        arithmetic = pixels * len(blocks) * (1 if isinstance(self.isa, Dsp) else 2)
        return arithmetic + pixels + len(blocks) + _LOOP_INSTRUCTIONS / self.span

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
        builder = inputs[0].base.builder
        together = len(blocks) if len(inputs) > 1 else self._streamed
        for step, place in enumerate(weights):
            x = None
            for first in range(0, len(blocks), together):
                held = self._load(place, blocks[first : first + together], padded=padded)
                for row, pixel in zip(accumulators, inputs, strict=True):
                    if x is None or len(inputs) > 1:
                        x = self._take_input(row, pixel + step)
                    for accumulator, weight in zip(row[first:], held, strict=False):
                        accumulator.value = x.muladd(weight, accumulator.value)
                        builder.schedule_barrier(accumulator.value)

    def _take_input(self, accumulators: Sequence[Variable], place: Pointer) -> Value:
        return self.load_input(place, 1, 1)

    @property
    def _streamed(self) -> int:
        """How many weights a tile of one pixel holds at a time."""
        return 1

    def _load(self, place: Pointer, blocks: Sequence[ChannelBlock], *, padded: bool) -> list[Value]:
        return [self.load_weights(place, block, padded=padded) for block in blocks]


class LongSpanMicrokernel(ScalarMicrokernel):
    """Unrolls more steps: those of one pixel are short, and a shallow layer then needs no loop."""

    span = 8


class UnsignedWeightsMicrokernel(LongSpanMicrokernel):
    """For Armv6-M, which loads a byte at a fixed offset only if it is unsigned.

    The weights are stored with 128 added. One more accumulator sums the inputs, to undo that.
    """

    def fits(self, pixels: int, blocks: int) -> bool:
        return pixels == 1 and super().fits(pixels, blocks + 1)

    def pack(self, steps: Array) -> Array:
        return np.asarray(super().pack(steps) ^ np.int8(-UNSIGNED_OFFSET))

    def load_weights(self, weights: Pointer, block: ChannelBlock, *, padded: bool) -> Value:
        return (weights + block.start).load().bitcast(U8).to(I32)

    def init_accumulators(self, initial: Sequence[Value], pixels: int) -> list[list[Variable]]:
        return super().init_accumulators([*initial, initial[0].builder.constant(I32, 0)], pixels)

    def pixel_results(self, accumulators: Accumulators, pixel: int) -> list[Value]:
        *sums, inputs = super().pixel_results(accumulators, pixel)
        return [total - inputs * UNSIGNED_OFFSET for total in sums]

    def _take_input(self, accumulators: Sequence[Variable], place: Pointer) -> Value:
        x = super()._take_input(accumulators, place)
        accumulators[-1].value += x
        x.builder.schedule_barrier(x, accumulators[-1].value)
        return x


@dataclass(frozen=True)
class FpuMicrokernel(ScalarMicrokernel):
    """Multiplies floats on Cortex-M4F, where one VLDM loads a step's packed weights."""

    def fits(self, pixels: int, blocks: int) -> bool:
        return pixels * blocks <= _MAX_FLOAT_TILE and (pixels == 1 or blocks <= _STREAMED_FLOATS)

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        return (pixels + 1) * len(blocks) + 2 * pixels + _LOOP_INSTRUCTIONS / self.span

    @property
    def _streamed(self) -> int:
        return _STREAMED_FLOATS

    def _load(self, place: Pointer, blocks: Sequence[ChannelBlock], *, padded: bool) -> list[Value]:
        if not padded:
            return super()._load(place, blocks, padded=padded)
        assert isinstance(self.isa, Microcontroller)
        return self.isa.load_floats(place + blocks[0].start, len(blocks))


@dataclass(frozen=True)
class HeliumFloatMicrokernel(Microkernel):
    """Multiplies a vector of weights by inputs in core registers, which need no broadcast."""

    span = 4
    is_in_order = True

    def blocks(self, channels: int) -> list[ChannelBlock]:
        """Helium has no vector of two floats, so two channels get a whole one."""
        lanes = self.isa.lanes
        return [b._replace(lanes=lanes) if b.lanes > 1 else b for b in super().blocks(channels)]

    def fits(self, pixels: int, blocks: int) -> bool:
        return pixels * blocks + 2 <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        loads = pixels / self._steps_per_load(pixels) + len(blocks)
        return pixels * len(blocks) + loads + _LOOP_INSTRUCTIONS / self.span

    def _steps_per_load(self, pixels: int) -> int:
        """LDRD loads the inputs of two steps, if there are core registers for both."""
        return 2 if pixels <= 4 else 1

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
        builder, together = inputs[0].base.builder, self._steps_per_load(len(inputs))
        for first in range(0, len(weights), together):
            steps = range(first, min(first + together, len(weights)))
            # GCC pairs the loads only if they are of integers.
            loaded = [
                [(pixel + step).to(I32).load().bitcast(F32) for step in steps] for pixel in inputs
            ]
            for step in steps:
                for number, block in enumerate(blocks):
                    vector = self.load_weights(weights[step], block, padded=padded)
                    for row, x in zip(accumulators, loaded, strict=True):
                        row[number].value = vector.muladd(x[step - first], row[number].value)
                    builder.schedule_barrier(*(row[number].value for row in accumulators))


@FLOAT_MICROKERNELS.register(priority=10, isa=lambda isa: isinstance(isa, Microcontroller))
def _for_floats(isa: Isa) -> Microkernel | None:
    assert isinstance(isa, Microcontroller)
    if isinstance(isa, Helium):
        return HeliumFloatMicrokernel(isa)
    return FpuMicrokernel(isa) if isa.float_registers else None


@INT16_MICROKERNELS.register(priority=5, isa=lambda isa: isinstance(isa, Microcontroller))
def _for_integers(isa: Isa) -> Microkernel | None:
    return ScalarMicrokernel(isa) if isa.lanes == 1 else None


@INT8_MICROKERNELS.register(priority=5, isa=lambda isa: isinstance(isa, Microcontroller))
def _for_bytes(isa: Isa, shape: GemmShape) -> Microkernel | None:
    if isinstance(isa, Armv6M):
        return UnsignedWeightsMicrokernel(isa)
    is_shallow = shape.length // LongSpanMicrokernel.span == 1
    suits = isa.lanes == 1 and (shape.pixels == 1 or is_shallow)
    return LongSpanMicrokernel(isa) if suits else None
