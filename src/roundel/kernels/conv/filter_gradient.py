"""Computes a convolution's filter gradient (backward weights) straight from NHWC tensors.

For each filter tap, it sums over all pixels the input under that tap times the output's gradient.
"""

from dataclasses import dataclass
from math import prod

from roundel.ir import Dim
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import Microkernel, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, minimum
from roundel.lang.targets import Target

_MAX_BLOCKS = 4


@dataclass(frozen=True)
class ConvFilterGradient(Kernel):
    """Adds to `output`. A tile of taps by channels stays in registers for a band of image rows."""

    #: An im2col view of the input: [image, y, x, *rows, tap, channel]. Channels may broadcast.
    patches: View
    #: [image, y, x, channel]
    gradient: View
    #: [*rows, tap, channel]
    output: View
    tile_channels: int
    #: So many rows of pixels stay in the cache while every tile passes over them.
    band: int

    @classmethod
    def of(
        cls, target: Target, patches: View, gradient: View, output: View
    ) -> "ConvFilterGradient":
        """Splits the last axis of taps into rows of a size that suits the registers."""
        microkernel = Microkernel(target.isa)
        taps, channels = map(require_static, output.shape[-2:])
        tiles = [
            (length, blocks_of(min(count * target.isa.lanes, channels), target.isa.lanes))
            for count in range(1, _MAX_BLOCKS + 1)
            for length in range(1, min(taps, target.isa.registers) + 1)
            if taps % length == 0 and microkernel.fits(length, count)
        ]

        def cycles(length: int, width: int) -> float:
            parts = [(width, channels // width), (channels % width, 1)]
            costs = (
                n * microkernel.cycles(length, microkernel.blocks(part))
                for part, n in parts
                if part
            )
            return sum(costs) / length

        shapes = [(length, sum(block.length for block in blocks)) for length, blocks in tiles]
        length, width = min(shapes, key=lambda shape: cycles(*shape))
        patches, output = (
            view.divided(view.rank - 2, taps // length, length) for view in (patches, output)
        )
        row_bytes = 4 * (
            abs(require_static(patches.strides[1])) + require_static(gradient.strides[1])
        )
        return cls(
            patches,
            gradient,
            output,
            width,
            max(target.options.cache_bytes // 2 // max(row_bytes, 1), 1),
        )

    @property
    def rows(self) -> Dim:
        return prod(map(require_static, self.output.shape[:-2]))

    def emit(self, builder: KernelBuilder) -> None:
        images, height, _, channels = map(require_static, self.gradient.shape)
        with (
            builder.loop(0, images) as image,
            builder.loop(0, height, self.band) as first,
            builder.loop(builder.start, builder.stop) as row,
        ):
            end = (
                height if self.band >= height else minimum(builder.index(first) + self.band, height)
            )
            place = builder.unravel(row, self.output.shape[:-2])
            for channel, length in builder.sweep(0, channels, self.tile_channels):
                self._tile(builder, image, (first, end), place, channel, length)

    def _tile(
        self,
        builder: KernelBuilder,
        image: Index,
        band: tuple[Index, Index],
        place: list[Index],
        channel: Index,
        length: int,
    ) -> None:
        patches, gradient = self.patches, self.gradient
        taps = range(require_static(self.output.shape[-2]))
        blocks = blocks_of(length, builder.isa.lanes)
        corner = builder.pointer(self.output, [*place, 0, channel])
        addresses = {
            (t, b): corner + (t * require_static(self.output.strides[-2]) + b.start)
            for t in taps
            for b in blocks
        }
        accumulators = {
            (t, b): builder.variable(address.load(b.length, b.lanes))
            for (t, b), address in addresses.items()
        }
        tap_stride, channel_stride = map(require_static, patches.strides[-2:])
        with builder.loop(*band) as y, builder.loop(0, require_static(gradient.shape[2])) as x:
            factors = builder.pointer(gradient, [image, y, x, channel])
            vectors = [load_block(builder, gradient, factors + b.start, b) for b in blocks]
            inputs = builder.pointer(patches, [image, y, x, *place, 0, channel])
            for tap in taps:
                first = inputs + tap * tap_stride
                shared = None if channel_stride else load_block(builder, patches, first, blocks[0])
                for block, vector in zip(blocks, vectors, strict=True):
                    patch_values = (
                        load_block(builder, patches, first + block.start, block)
                        if shared is None
                        else shared
                    )
                    accumulator = accumulators[tap, block]
                    accumulator.value = patch_values.resized(block.lanes).muladd(
                        vector, accumulator.value
                    )
        for (tap, block), address in addresses.items():
            address.store(accumulators[tap, block].value, block.length)
