"""Pools in two separable passes, each vectorized along the image's rows.

The first pass reduces a window's rows into a line of scratch, which is padded with the identity.
The second reduces neighbouring pixels of that line by unaligned loads. So a window costs its height
plus its width, and any number of channels fills the vectors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.copy import copy_run
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.flat_rows import by_flat_rows, has_few_channels, has_flat_rows
from roundel.kernels.images.pool import clipped_window
from roundel.kernels.images.window import Window, images_in_range
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Kernel, KernelBuilder, views_in
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.reductions.fold import CHUNK_LENGTH, Average, Reducer
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Index, Pointer, Value, minimum
from roundel.lang.shuffles import pick_lanes
from roundel.lang.targets import Target

#: A load that spans two recent stores stalls, so short lines are made several at a time.
_BAND_ELEMENTS, _MAX_BAND_ROWS = 2048, 8
_MAX_UNROLLED_TAPS = 5
_ACCUMULATORS = 4
#: From this size on, two passes are faster even where the channels fill the vectors.
_MIN_WINDOW_AREA = 9


@dataclass(frozen=True)
class SeparablePool(Windowed):
    """Pools rows and then columns. It gives `Pool`'s results, but for a float sum's order."""

    reducer: Reducer
    #: [row of a band, the padded columns and channels + a vector]
    lines: View

    @property
    def hoists_addresses(self) -> bool:
        return True

    @property
    def _channels(self) -> int:
        return require_static(self.window.image.shape[3])

    def emit(self, builder: KernelBuilder) -> None:
        window, band_rows = self.window, require_static(self.lines.shape[0])
        self._pad_lines(builder)
        for batch, first, end in images_in_range(
            builder, window.image.shape[:1], window.outputs[0]
        ):
            with builder.loop(first, end, band_rows) as top:
                count = minimum(end - top, band_rows) if band_rows > 1 else 1
                for reduce in (self._reduce_rows, self._reduce_columns):
                    with builder.loop(0, count) as line:
                        reduce(builder, [*batch, top + line], builder.pointer(self.lines, [line]))

    def _pad_lines(self, builder: KernelBuilder) -> None:
        identity = self.reducer.fold.identity(builder, self.lines.element)
        before = self.window.padding.left * self._channels
        end = before + self.window.image.shape[2] * self._channels
        with builder.loop(0, builder.size(self.lines.shape[0])) as row:
            line, after = builder.pointer(self.lines, [row]), self.lines.shape[1] - end
            copy_run(builder, line, identity, before)
            copy_run(builder, line + builder.size(end), identity, builder.size(after))

    def _input_rows(self, builder: KernelBuilder, row: Index) -> tuple[Index, Index]:
        window = self.window
        top, height = builder.size(window.top), builder.size(window.image.shape[1])
        return clipped_window(row, window.row_axis, top, height, any(window.padding[:2]))

    def _reduce_rows(self, builder: KernelBuilder, output: list[Index], line: Pointer) -> None:
        image, reducer = self.window.image, self.reducer
        top, count = self._input_rows(builder, output[1])
        corner, pitch = builder.pointer(image, [output[0], top]), builder.size(image.strides[1])
        line += self.window.padding.left * self._channels
        length = builder.size(image.shape[2] * self._channels)
        for start, blocks in sweep_blocks(builder, length, builder.isa.lanes, []):
            totals = [builder.variable(reducer.start(builder, image, b.lanes)) for b in blocks]
            for y in _taps(builder, count):
                first = corner + start + y * pitch
                for total, block in zip(totals, blocks, strict=True):
                    loaded = load_block(builder, _as_row(image), first + block.start, block)
                    term = reducer.term_of(builder, image, loaded, {})
                    total.value = reducer.fold.combine(total.value, term)
            for total, block in zip(totals, blocks, strict=True):
                (line + start + block.start).store(total.value, block.length, block.limit)

    def _reduce_columns(self, builder: KernelBuilder, output: list[Index], line: Pointer) -> None:
        _, rows = self._input_rows(builder, output[1])
        line += builder.size(self.window.unused_padding[1] * self._channels)
        for start, blocks, totals in self._tiles(builder, line):
            vectors = [
                OutputVector(
                    (), b, self.reducer.finish(total, self._count(builder, rows, start, b))
                )
                for b, total in zip(blocks, totals, strict=True)
            ]
            EpilogueWriter(builder, self.epilogue, [*output, 0, start]).write(vectors)

    def _tiles(
        self, builder: KernelBuilder, line: Pointer
    ) -> Iterator[tuple[Index, list[ChannelBlock], list[Value]]]:
        """Yields, inside loops, a tile's place in the output row, its blocks and their totals."""
        lanes, channels, stride = builder.isa.lanes, self._channels, self.window.column_axis.stride
        width = builder.size(self.window.outputs[1])
        if stride == 1:
            views = views_in(self.epilogue)
            for start, blocks in sweep_blocks(builder, width * channels, lanes, views):
                totals = self._fold_taps(builder, line + start, [block.start for block in blocks])
                yield (
                    start,
                    blocks,
                    [t.resized(b.lanes) for t, b in zip(totals, blocks, strict=True)],
                )
            return
        # Windows are reduced at every pixel, and shuffles then pick those a stride apart.
        for column, count in builder.sweep(0, width, lanes, 4):
            first, blocks = line + column * (stride * channels), blocks_of(count * channels, lanes)
            offsets = (np.arange(count)[:, None] * stride * channels + np.arange(channels)).ravel()
            totals = [self._fold_at(builder, first, offsets[b.start :][:lanes], b) for b in blocks]
            yield column * channels, blocks, totals

    def _fold_at(
        self, builder: KernelBuilder, first: Pointer, offsets: Array, block: ChannelBlock
    ) -> Value:
        lanes = builder.isa.lanes
        starts: list[int] = []
        picks: list[int | None] = []
        for offset in offsets.tolist():
            if not starts or offset >= starts[-1] + lanes:
                starts.append(offset)
            picks.append((len(starts) - 1) * lanes + offset - starts[-1])
        picks += [None] * (block.lanes - block.length)
        return pick_lanes(self._fold_taps(builder, first, starts), picks)

    def _fold_taps(
        self, builder: KernelBuilder, first: Pointer, starts: Sequence[int]
    ) -> list[Value]:
        """Returns, for each start, a whole vector of the windows that begin there."""
        lanes = builder.isa.lanes
        results: list[Value] = []
        for group in range(0, len(starts), _ACCUMULATORS):
            some = starts[group : group + _ACCUMULATORS]
            totals = [builder.variable((first + start).load(lanes)) for start in some]
            for tap in _taps(builder, self.window.column_axis.taps - 1):
                pixel = first + (tap + 1) * self._channels
                for total, start in zip(totals, some, strict=True):
                    total.value = self.reducer.fold.combine(
                        total.value, (pixel + start).load(lanes)
                    )
            results += [total.value for total in totals]
        return results

    def _count(
        self, builder: KernelBuilder, rows: Index, start: Index, block: ChannelBlock
    ) -> Index:
        """Returns how many pixels of each lane's window lie inside the image."""
        window, axis = self.window, self.window.column_axis
        if self.reducer.average is None or not any(window.padding[2:4]):
            return rows * axis.taps
        first, left, width, height = (
            builder.index(number).to(I32)
            for number in (
                start,
                builder.size(window.left),
                builder.size(window.image.shape[2]),
                rows,
            )
        )
        lanes = tuple(range(block.start, block.start + block.lanes))
        columns = (builder.constant(I32.of(block.lanes), lanes) + first) // self._channels
        return clipped_window(columns, axis, left, width, is_padded=True)[1] * height


def _as_row(image: View) -> View:
    return image.restrided([image.shape[2] * image.shape[3]], [1])


def _taps(builder: KernelBuilder, count: Index) -> Iterator[Index]:
    if isinstance(count, int) and count <= _MAX_UNROLLED_TAPS:
        yield from range(count)
    else:
        with builder.loop(0, count) as tap:
            yield tap


def separable_pool(
    target: Target, window: Window, epilogue: Epilogue, reducer: Reducer
) -> list[Kernel] | None:
    """Returns None where `Pool` is as fast, or its order of summing is required."""
    image, rows, columns = window.image, window.row_axis, window.column_axis
    is_float, channels = image.element.is_float, image.shape[3]
    if not (target.has_fast_vectors and isinstance(channels, int)):
        return None
    if image.strides[2] != channels:
        return None
    is_ordered = is_float and target.options.strict and reducer.average is not None
    if is_ordered or (reducer.wide and not is_float):
        return None
    is_wide = is_float and columns.stride == 1 and rows.taps * columns.taps >= _MIN_WINDOW_AREA
    is_wide = is_wide and size_hint(window.outputs[1]) >= columns.taps and has_flat_rows(epilogue)
    if (
        not (has_few_channels(image, target) or is_wide)
        or max(rows.taps, columns.taps) > CHUNK_LENGTH
    ):
        return None
    length = (window.padding.left + image.shape[2] + window.padding.right) * channels
    band_rows = min(max(_BAND_ELEMENTS // max(size_hint(length), 1), 1), _MAX_BAND_ROWS)
    dtype = DType.FLOAT32 if is_float else DType.INT32
    lanes = target.isa.lanes
    lines = View.scratch(dtype, (band_rows, (ceil_div(length, lanes) + 1) * lanes))
    result_type = DType.FLOAT32 if reducer.average is Average.REAL else dtype
    return by_flat_rows(epilogue, result_type, lambda e: SeparablePool(window, e, reducer, lines))
