"""Defines what the two-pass GEMM needs from a core's microkernel."""

from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32, Pointer, Value
from roundel.lang.assembly import Routine

#: The most channels whose sums are in scratch at once.
BLOCK = 32


class Packing(NamedTuple):
    """The addresses and int32 numbers for packing one matrix at run time."""

    source: Pointer
    packed: Pointer
    biases: Pointer | None
    input_zero_point: Value
    weight_zero_point: Value


@dataclass(frozen=True)
class TileMicrokernel:
    """Multiplies the patches of a few pixels by tiles of filters, in steps along K."""

    pixels: int
    #: The length of a filter, before it is padded to whole steps.
    depth: int
    channels: int
    #: The size of an input as the patches hold it: 1 or 2.
    input_bytes: int
    is_int4: bool = False
    #: Whether the inputs are int8 that may have a zero point.
    has_input_zero_point: bool = False
    #: Whether the weights have one, for which the epilogue needs the sum of each pixel's inputs.
    has_weight_zero_point: bool = False

    @property
    def step(self) -> int:
        """The inputs of each pixel that one K step takes."""
        raise NotImplementedError

    @property
    def filters(self) -> int:
        """The filters in a tile."""
        raise NotImplementedError

    @property
    def is_staged(self) -> bool:
        """Whether `stage_routine` must first copy the patches to scratch, in the order of use."""
        raise NotImplementedError

    @property
    def patch_depth(self) -> int:
        """The distance in elements from one pixel's patch to the next, before any staging."""
        return self.steps * self.step

    @property
    def input_step(self) -> int:
        """The distance in bytes from one K step's inputs to the next's."""
        raise NotImplementedError

    @property
    def pixel_step(self) -> int:
        """The distance in bytes from one pixel's staged inputs to the next's."""
        raise NotImplementedError

    @property
    def staged_bytes(self) -> int:
        """The size of a tile's staged inputs, whether they are by pixel or by step."""
        return max(self.pixels * self.pixel_step, self.steps * self.input_step)

    @property
    def weight_offset(self) -> int:
        """What `pack` adds to each weight. It then acts as their zero point."""
        return 0

    @property
    def sums_inputs(self) -> bool:
        return self.has_weight_zero_point or bool(self.weight_offset)

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.step)

    @property
    def block(self) -> int:
        """The channels that the scratch has room for, in whole tiles and whole vectors."""
        return min(4 * ceil_div(self.channels, 4), BLOCK)

    def weight_bytes(self, channels: int, steps: int) -> int:
        """Returns the size of some K steps of some filters, once they are packed."""
        padded = ceil_div(channels, self.filters) * self.filters
        return padded * steps * self.step // (2 if self.is_int4 else 1)

    def magnitudes(self, weights: Array) -> Array:
        """Bounds the factor by which each weight can take an input into an accumulator."""
        return abs(weights)

    def sums_scratch(self) -> View:
        """Returns the scratch for `multiply_routine`, viewed as [pixel, channel]."""
        raise NotImplementedError

    def pack(self, weights: Array) -> Array:
        """Returns the bytes that `multiply_routine` reads, for [channel, K step, depth]."""
        raise NotImplementedError

    def biases_scratch(self) -> View | None:
        """Returns scratch for biases, if `emit_pack` folds the inputs' zero point into some."""
        return None

    def emit_pack(self, builder: KernelBuilder, weights: View, packing: Packing) -> None:
        """Packs an int8 [channel, depth] at run time, and pads it so that padding adds nothing."""
        raise NotImplementedError

    def fill_last_steps(self, builder: KernelBuilder, packed: Pointer, byte: Value) -> None:
        """Fills the last K step of each tile, if some of it is padding."""
        if self.depth % self.step == 0:
            return
        word, words = (byte & 255) * 0x01010101, self.weight_bytes(self.filters, 1) // 4
        with builder.loop(0, ceil_div(self.channels, self.filters)) as tile:
            last_step = packed.to(I32) + tile * (self.steps * words) + (self.steps - 1) * words
            for first in range(0, words, builder.isa.lanes):
                (last_step + first).store(word.splat(builder.isa.lanes))

    def stage_routine(self, pixels: int) -> Routine:
        """Returns the routine that takes the scratch and so many pixels' patches.

        It also takes an address for the sum of each pixel's inputs less their zero point, and that
        zero point negated.
        """
        raise NotImplementedError

    def multiply_routine(self, steps: int) -> Routine:
        """Returns the routine that takes the inputs, the weights, the sums and a count of tiles."""
        raise NotImplementedError
