"""Fits NEON's GEMM microkernels to 32-bit Arm, which has 16 vector registers and not 32.

A tile has about eight accumulators. The usual cores run in order and cannot hide a load behind
arithmetic, so the tile search counts both.
"""

from collections.abc import Sequence

from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.kernels.gemm.microkernels.neon import (
    NeonByLaneMicrokernel,
    NeonInt8MullMicrokernel,
    NeonInt16Microkernel,
)
from roundel.kernels.gemm.microkernels.selection import (
    FLOAT_MICROKERNELS,
    INT8_MICROKERNELS,
    INT16_MICROKERNELS,
    GemmShape,
)
from roundel.lang import I8, I16, Pointer, Value
from roundel.lang.targets import Isa
from roundel.lang.targets.arm import halves, pair_sums, widening_multiply
from roundel.lang.targets.armv7 import is_armv7

#: More pixels run out of general registers for their pointers, and of the first four vector
#: registers, which alone can give a 16-bit lane.
_MAX_PIXELS = 4
#: A multiply-add can update the same accumulator again after about this many others.
_LATENCY = 4
#: The cost of loading a vector, in arithmetic instructions.
_LOAD_COST = 1.5


class _SixteenRegisters(NeonByLaneMicrokernel):
    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        per_accumulator, per_pixel = self.instructions
        computing = max(pixels * len(blocks), _LATENCY) * per_accumulator + pixels * per_pixel
        return computing + _LOAD_COST * (len(blocks) + pixels / self.span)


class Armv7FloatMicrokernel(_SixteenRegisters):
    """The float32 microkernel, on VMLA by lane."""

    def fits(self, pixels: int, blocks: int) -> bool:
        # Two pairs of weights, so that the next can be loaded while these are multiplied.
        return pixels <= _MAX_PIXELS and pixels * (blocks + 1) + 4 <= self.isa.registers


class Armv7Int16Microkernel(_SixteenRegisters, NeonInt16Microkernel):
    """The int16 microkernel, on VMLAL by lane."""

    def fits(self, pixels: int, blocks: int) -> bool:
        return pixels <= _MAX_PIXELS and pixels * (blocks + 1) + 3 <= self.isa.registers


class Armv7Int8Microkernel(_SixteenRegisters, NeonInt8MullMicrokernel):
    """The int8 microkernel, on VMULL, VMLAL and VPADAL. Its loads broadcast the inputs."""

    def fits(self, pixels: int, blocks: int) -> bool:
        # Each block has its weights and a pending product, beside one pixel's inputs.
        return pixels <= _MAX_PIXELS and (pixels + 2) * blocks + 1 <= self.isa.registers

    def _broadcast_pair(self, inputs: Pointer, available: int) -> Value:
        if available < 2:
            pair = (
                inputs.load(1, 2) if available == 1 else inputs.base.builder.constant(I8.of(2), 0)
            )
            return pair.bitcast(I16).splat(4).bitcast(I8)
        return inputs.to(I16).load().splat(4).bitcast(I8)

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
        for step, place in enumerate(weights):
            vectors = [halves(self.load_weights(place, block, padded=padded)) for block in blocks]
            firsts = self.depth * step, self.depth * step + 2
            for pixel_accumulators, pixel in zip(accumulators, inputs, strict=True):
                pairs = [self._broadcast_pair(pixel + n, available - n) for n in firsts]
                products = [list(map(widening_multiply, both, pairs)) for both in vectors]
                for accumulator, (low, high) in zip(pixel_accumulators, products, strict=True):
                    accumulator.value += pair_sums(low + high)
            place.base.builder.schedule_barrier(*(a.value for row in accumulators for a in row))


FLOAT_MICROKERNELS.register(priority=25, isa=is_armv7)(Armv7FloatMicrokernel)
INT16_MICROKERNELS.register(priority=25, isa=is_armv7)(Armv7Int16Microkernel)


@INT8_MICROKERNELS.register(priority=25, isa=is_armv7)
def _vmull(isa: Isa, _: GemmShape) -> Microkernel:
    return Armv7Int8Microkernel(isa)
