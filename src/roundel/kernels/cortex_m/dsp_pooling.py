"""Implements int8 average pooling on SXTAB16, which adds two channels' bytes to two halfwords."""

from dataclasses import dataclass

from roundel.ir.dims import shape_hint
from roundel.kernels.cortex_m.load_scheduler import scheduled
from roundel.kernels.epilogue import EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.images.pool import Pool
from roundel.kernels.images.window import Window, images_in_range
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32
from roundel.lang.assembly import CORE_REACH, LR, Assembler, Cursor, R, Routine, Shifted

#: The channels in a word.
LANES = 4
#: A halfword holds the sum of this many bytes.
_MAX_PIXELS = 256
#: A smaller window takes less time than the call.
_MIN_PIXELS = 8
_UNROLLED_PIXELS = 4


def suits_dsp_pooling(window: Window) -> bool:
    pixels = window.row_axis.taps * window.column_axis.taps
    *_, channels = shape_hint(window.image.shape)
    is_whole = window.padding.is_empty and channels % LANES == 0
    return is_whole and _MIN_PIXELS <= pixels <= _MAX_PIXELS


@dataclass(frozen=True)
class DspAveragePool(Pool):
    """Sums four channels of a window at a time. Images are dense."""

    #: The four sums, as int16.
    sums: View

    def _routine(self) -> Routine:
        a = Assembler("sum_window", "Sums four channels of a window.", "sums", "image")
        *_, width, depth = shape_hint(self.window.image.shape)
        rows, columns = self.window.row_axis.taps, self.window.column_axis.taps
        if columns == width:
            rows, columns = 1, rows * columns
        even, odd = R[2:4]
        a("movs", even, 0)
        a("movs", odd, 0)
        with a.repeat(R[12], rows):
            for count in a.pieces(columns, _UNROLLED_PIXELS, LR):
                with scheduled(a, R[4 : 4 + _UNROLLED_PIXELS]) as block:
                    pixels = Cursor(block, R[1], CORE_REACH)
                    for pixel in range(count):
                        word = block.load(pixels.near(pixel * depth))
                        block("sxtab16", even, even, word)
                        block("sxtab16", odd, odd, Shifted(word, "ror", 8))
                    pixels.next_origin(count * depth)
            if rows > 1:
                a.offset(R[1], R[1], (width - columns) * depth)
        a("pkhbt", R[1], even, Shifted(odd, "lsl", 16))
        a("pkhtb", R[2], odd, Shifted(even, "asr", 16))
        a("stm", R[0], frozenset(R[1:3]))
        return a.finish()

    def emit(self, builder: KernelBuilder) -> None:
        window, sums = self.window, builder.pointer(self.sums)
        row_axis, column_axis = window.row_axis, window.column_axis
        (block,) = blocks_of(1, 1)
        for batch, first, end in images_in_range(
            builder, window.image.shape[:1], window.outputs[0]
        ):
            with (
                builder.loop(first, end) as row,
                builder.loop(0, builder.size(window.outputs[1])) as column,
                builder.loop(0, builder.size(window.image.shape[3]), LANES) as channel,
            ):
                corner = [*batch, row * row_axis.stride, column * column_axis.stride, channel]
                builder.run(self._routine(), sums, builder.pointer(window.image, corner))
                with builder.loop(0, LANES) as lane:
                    total = (sums + lane).load().to(I32)
                    mean = self.reducer.finish(total, row_axis.taps * column_axis.taps)
                    position = [*batch, row, column, channel + lane]
                    writer = EpilogueWriter(builder, self.epilogue, position)
                    writer.write([OutputVector((), block, mean)])
