"""Fuses Winograd's three stages for images of any size, by running them on a few tiles at a time.

A chunk is some consecutive tiles in row-major order, and may span rows. Its transformed inputs and
products therefore take the same scratch, and stay in cache, whatever the image's width.
"""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.conv.winograd_transforms import OutputTransform, WinogradInputTransform
from roundel.kernels.images.window import Band, PixelCursor
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.lang import select

#: The tiles that the scratch has room for, which is more than any register tile has rows.
MAX_CHUNK_TILES = 32
#: Each chunk reads all the weights, which this many tiles repay.
_MIN_CHUNK_TILES = 12


@dataclass(frozen=True)
class WinogradChunks(Kernel):
    """Runs the three stages on each chunk, which between them is [tile, 1, point × channel].

    Its rows are the rows of tiles.
    """

    input_transform: WinogradInputTransform
    gemm: Kernel
    output_transform: OutputTransform

    @property
    def rows(self) -> Dim:
        return self.input_transform.rows

    def emit(self, builder: KernelBuilder) -> None:
        for band in self.input_transform.bands(builder):
            self._emit_band(builder, band)

    def _emit_band(self, builder: KernelBuilder, band: Band) -> None:
        side = self.output_transform.side
        columns = builder.size(self.input_transform.window.outputs[1])
        usual = ceil_div(_MIN_CHUNK_TILES, self.gemm.grain) * self.gemm.grain
        # The last chunk takes in a short remainder.
        longest = min(usual + usual // 2, MAX_CHUNK_TILES)
        reading, writing = (PixelCursor(builder, band.first, 0, columns) for _ in range(2))
        remaining = builder.variable(builder.index((band.end - band.first) * columns))
        with builder.while_(lambda: remaining.value > 0):
            count = select(remaining.value <= longest, remaining.value, builder.index(usual))
            remaining.value -= count
            with builder.loop(0, count) as slot:
                self.input_transform.emit_tile(builder, band, *reading.take(), [slot, 0])
            with builder.part(builder.index(0), count, {}):
                self.gemm.emit(builder)
            with builder.loop(0, count) as slot:
                row, column = writing.take()
                place = [*band.batch, row, column * side]
                self.output_transform.emit_tile(builder, place, (1, side), [slot, 0])
