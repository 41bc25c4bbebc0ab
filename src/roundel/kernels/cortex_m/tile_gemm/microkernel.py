"""Defines what the two-pass GEMM needs from a core's microkernel."""

from dataclasses import dataclass

from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import Routine

#: The most channels whose sums are in scratch at once.
BLOCK = 32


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
    #: Whether int8 inputs have a zero point, which is subtracted as they are widened.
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
    def widens(self) -> bool:
        """Whether `widen_routine` must first copy the patches to int16 scratch."""
        raise NotImplementedError

    @property
    def input_step(self) -> int:
        """The distance in bytes from one K step's inputs to the next's."""
        raise NotImplementedError

    @property
    def pixel_step(self) -> int:
        """The distance in bytes from one pixel's widened inputs to the next's."""
        raise NotImplementedError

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
        return min(self.channels + -self.channels % 4, BLOCK)

    def weight_bytes(self, channels: int, steps: int) -> int:
        """Returns the size of some K steps of some filters, once they are packed."""
        padded = channels + -channels % self.filters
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

    def emit_pack(
        self, builder: KernelBuilder, packed: Pointer, first: Pointer, weights: View
    ) -> None:
        """Packs int8 [channel, depth] at run time, from `first` on. Padding is left as it is."""
        raise NotImplementedError

    def widen_routine(self, pixels: int) -> Routine:
        """Returns the routine that takes the int16 scratch and so many pixels' patches.

        It also takes an address for each pixel's sum of inputs, and the negated zero point.
        """
        raise NotImplementedError

    def multiply_routine(self, steps: int) -> Routine:
        """Returns the routine that takes the inputs, the weights, the sums and a count of tiles."""
        raise NotImplementedError
