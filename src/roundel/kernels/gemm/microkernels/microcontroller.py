"""Implements the GEMM microkernels for in-order cores: scalar ones, and Helium's for floats.

Their cost is a count of instructions, so the tile is as large as the registers allow and the K loop
is unrolled. Left alone, a C compiler would then load far ahead and reassociate the sums, which
spills the tile. A barrier after each few multiplications holds it to the order written here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.kernels.gemm.microkernels.base import Accumulators, ChannelBlock, Microkernel
from roundel.kernels.gemm.microkernels.selection import FLOAT_MICROKERNELS, INT16_MICROKERNELS
from roundel.lang import I32, Pointer, Value
from roundel.lang.targets import Isa
from roundel.lang.targets.cortex_m import Helium
from roundel.lang.targets.microcontroller import Microcontroller

#: Two pointers advance, and the loop compares and branches.
_LOOP_INSTRUCTIONS = 3
#: A tile of one pixel loads this many floats at a time.
_STREAMED_FLOATS = 8


@dataclass(frozen=True)
class ScalarMicrokernel(Microkernel):
    """Multiplies integers. It holds a step's weights, or with one pixel its input."""

    span = 4
    max_blocks = 16
    is_in_order = True

    def fits(self, pixels: int, blocks: int) -> bool:
        # Without a multiply-accumulate, a product takes one more register.
        return pixels * blocks + (blocks + 2 if pixels > 1 else 2) <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        return 2 * pixels * len(blocks) + pixels + len(blocks) + _LOOP_INSTRUCTIONS / self.span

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
                        x = self.load_input(pixel + step, 1, 1)
                    for accumulator, weight in zip(row[first:], held, strict=False):
                        accumulator.value = x.muladd(weight, accumulator.value)
                        builder.schedule_barrier(accumulator.value)

    @property
    def _streamed(self) -> int:
        """How many weights a tile of one pixel holds at a time."""
        return 1

    def _load(self, place: Pointer, blocks: Sequence[ChannelBlock], *, padded: bool) -> list[Value]:
        return [self.load_weights(place, block, padded=padded) for block in blocks]


@dataclass(frozen=True)
class FpuMicrokernel(ScalarMicrokernel):
    """Multiplies floats on Cortex-M4F, where one VLDM loads a step's packed weights."""

    def fits(self, pixels: int, blocks: int) -> bool:
        assert isinstance(self.isa, Microcontroller)
        is_loadable = pixels == 1 or blocks <= _STREAMED_FLOATS
        held = min(blocks, _STREAMED_FLOATS)
        return is_loadable and pixels * blocks + held + 2 <= self.isa.float_registers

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
        assert isinstance(self.isa, Helium)
        builder, together = inputs[0].base.builder, self._steps_per_load(len(inputs))
        for first in range(0, len(weights), together):
            steps = range(first, min(first + together, len(weights)))
            bits = [[(pixel + step).to(I32).load() for step in steps] for pixel in inputs]
            for step in steps:
                for number, block in enumerate(blocks):
                    vector = self.load_weights(weights[step], block, padded=padded)
                    for row, x in zip(accumulators, bits, strict=True):
                        total = row[number].value
                        row[number].value = self.isa.muladd_scalar(vector, x[step - first], total)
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
