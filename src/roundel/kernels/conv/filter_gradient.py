"""TapSums: for each tap of a filter, the sum over all pixels of what it meets times a gradient."""

from dataclasses import dataclass
from math import prod

from roundel.ir import Dim
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import Microkernel, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, minimum
from roundel.lang.targets import Target

_MOST_BLOCKS = 4


@dataclass(frozen=True)
class ConvFilterGradient(Kernel):
    """Adds to `sums`. A tile, a row's taps by some channels, stays in registers for a band."""

    #: [image, y, x, *rows, tap, channel]. All channels may meet the same element.
    met: View
    #: [image, y, x, channel]
    gradient: View
    #: [*rows, tap, channel]
    sums: View
    tile_channels: int
    #: So many rows of pixels stay in the cache while every tile passes over them.
    band: int

    @classmethod
    def of(cls, target: Target, met: View, gradient: View, sums: View) -> "ConvFilterGradient":
        """Cuts the last axis of taps into rows of a length that suits the registers."""
        product, (taps, channels) = Microkernel(target.isa), map(require_static, sums.shape[-2:])
        tiles = [
            (length, blocks_of(min(count * target.isa.lanes, channels), target.isa.lanes))
            for count in range(1, _MOST_BLOCKS + 1)
            for length in range(1, min(taps, target.isa.registers) + 1)
            if taps % length == 0 and product.fits(length, count)
        ]

        def cycles(length: int, width: int) -> float:
            parts = [(width, channels // width), (channels % width, 1)]
            each = (n * product.cycles(length, product.blocks(part)) for part, n in parts if part)
            return sum(each) / length

        shapes = [(length, sum(block.length for block in blocks)) for length, blocks in tiles]
        length, width = min(shapes, key=lambda shape: cycles(*shape))
        met, sums = (view.divided(view.rank - 2, taps // length, length) for view in (met, sums))
        row_bytes = 4 * (abs(require_static(met.strides[1])) + require_static(gradient.strides[1]))
        return cls(
            met, gradient, sums, width, max(target.options.cache_bytes // 2 // max(row_bytes, 1), 1)
        )

    @property
    def rows(self) -> Dim:
        return prod(map(require_static, self.sums.shape[:-2]))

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
            place = builder.unravel(row, self.sums.shape[:-2])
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
        met, gradient = self.met, self.gradient
        taps, blocks = (
            range(require_static(self.sums.shape[-2])),
            blocks_of(length, builder.isa.lanes),
        )
        corner = builder.pointer(self.sums, [*place, 0, channel])
        homes = {
            (t, b): corner + (t * require_static(self.sums.strides[-2]) + b.start)
            for t in taps
            for b in blocks
        }
        sums = {
            (t, b): builder.variable(home.load(b.length, b.lanes)) for (t, b), home in homes.items()
        }
        tap_stride, channel_stride = map(require_static, met.strides[-2:])
        with builder.loop(*band) as y, builder.loop(0, require_static(gradient.shape[2])) as x:
            factors = builder.pointer(gradient, [image, y, x, channel])
            vectors = [load_block(builder, gradient, factors + b.start, b) for b in blocks]
            inputs = builder.pointer(met, [image, y, x, *place, 0, channel])
            for tap in taps:
                first = inputs + tap * tap_stride
                shared = None if channel_stride else load_block(builder, met, first, blocks[0])
                for block, vector in zip(blocks, vectors, strict=True):
                    own = (
                        load_block(builder, met, first + block.start, block)
                        if shared is None
                        else shared
                    )
                    total = sums[tap, block]
                    total.value = own.resized(block.lanes).muladd(vector, total.value)
        for (tap, block), home in homes.items():
            home.store(sums[tap, block].value, block.length)
