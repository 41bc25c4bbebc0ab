"""Implements depthwise convolution on SMLAD, which applies two taps to two pixels of a plane."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import ceil_div, shape_hint
from roundel.kernels.cortex_m.channel_planes import PlanarDepthwise, RowGroup
from roundel.kernels.cortex_m.int4_channels import WeightWords
from roundel.kernels.cortex_m.load_scheduler import LoadScheduler, scheduled
from roundel.kernels.cortex_m.requantize import ChannelParams, as_words
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import I16, Pointer
from roundel.lang.assembly import (
    ALLOCATABLE,
    CORE_REACH,
    LR,
    SP,
    Address,
    Assembler,
    Cursor,
    R,
    Register,
    Routine,
)
from roundel.ops.core.checks import known

_PLANE, _PARAMS, _OUTPUT = R[:3]
#: The counts of rows and columns are kept on the stack, and need no register.
_FREE = ALLOCATABLE[3:]
#: The most accumulators in a tile, since requantization needs four more registers.
_MAX_COLUMNS = 6
_MAX_WEIGHT_WORDS = 6
#: More biases for each channel would cost more flash than the skipped padding is worth.
_MAX_BIASES = 2
_UNROLLED_COPIES = 12
#: Narrow rows are copied several at a time, up to this many pixels and this share of the image.
_GROUPED_COPIES, _GROUPED_SHARE = 20, 6
_SMALL_PLANE = 64
_MAX_POST_INDEX = 255

#: The filter taps that belong to the lower and the upper half of a word.
_Pair: TypeAlias = tuple[int | None, int | None]


class _RowLayout(NamedTuple):
    """Where the taps of each output column fall in a row of the plane.

    If one tile spans the row, the plane may leave out the words that would hold only padding. A
    column at the edge then gets a bias of its own, which includes the taps that it skips.
    """

    window: Window
    skips_padding: bool

    @classmethod
    def of(cls, window: Window) -> "_RowLayout":
        bare, width = cls(window, skips_padding=True), require_static(window.outputs[1])
        fits = width <= bare.max_columns and all(map(bare.pairs, range(width)))
        return (
            bare if fits and len(bare.biases) <= _MAX_BIASES else cls(window, skips_padding=False)
        )

    @property
    def left(self) -> int:
        """The place of the row's first pixel."""
        return 0 if self.skips_padding else self.window.padding.left

    @property
    def pitch(self) -> int:
        right = 0 if self.skips_padding else self.window.padding.right
        return 2 * ceil_div(self.left + require_static(self.window.image.shape[2]) + right, 2)

    def _all_pairs(self, column: int) -> dict[int, _Pair]:
        axis = self.window.column_axis
        first = column * axis.stride + self.left - self.window.padding.left
        taps = {first + tap * axis.dilation: tap for tap in range(axis.taps)}
        words = sorted({place // 2 for place in taps})
        return {word: (taps.get(2 * word), taps.get(2 * word + 1)) for word in words}

    def pairs(self, column: int) -> dict[int, _Pair]:
        """Maps each word of the row that a column reads to the taps that apply to it."""
        pairs = self._all_pairs(column).items()
        return {word: taps for word, taps in pairs if 0 <= 2 * word < self.pitch}

    def skipped_taps(self, column: int) -> tuple[int, ...]:
        applied = {tap for taps in self.pairs(column).values() for tap in taps}
        return tuple(tap for tap in range(self.window.column_axis.taps) if tap not in applied)

    @property
    def biases(self) -> list[tuple[int, ...]]:
        """For each of a channel's biases, the skipped taps that it includes."""
        columns = require_static(self.window.outputs[1]) if self.skips_padding else 1
        return list(dict.fromkeys(map(self.skipped_taps, range(columns))))

    @property
    def weight_words(self) -> list[_Pair]:
        """The tap pairs that store one filter row. A lone tap is taken from any of them."""
        tap_pairs = [pair for column in (0, 1) for pair in self._all_pairs(column).values()]
        words = list(dict.fromkeys(pair for pair in tap_pairs if None not in pair))
        taps = range(self.window.column_axis.taps)
        lone = [tap for tap in taps if not any(tap in word for word in words)]
        return [*words, *zip(lone[::2], [*lone[1::2], None], strict=False)]

    @property
    def max_columns(self) -> int:
        """The accumulators that leave registers for a row's weights and two words of inputs."""
        count = len(self.weight_words)
        return min(len(_FREE) - 2 - count, _MAX_COLUMNS) if count <= _MAX_WEIGHT_WORDS else 0


def fits_registers(window: Window) -> bool:
    return _RowLayout.of(window).max_columns > 0


@dataclass(frozen=True)
class DspDepthwise(PlanarDepthwise):
    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View, most_bytes: int
    ) -> Self:
        assert isinstance(fill.buffer, Tensor)
        zero_point = known(fill.buffer).item(0)
        padded = layer.filters.sum(axis=(1, 3), dtype=np.int64) * zero_point
        skipped = [padded[:, list(taps)].sum(axis=1) for taps in _RowLayout.of(window).biases]
        biases = layer.biases[:, np.newaxis] + np.stack(skipped, axis=1)
        return super().of(window, layer._replace(biases=biases), output, fill, most_bytes)

    @classmethod
    def packed(cls, window: Window, layer: ChannelParams) -> Array:
        """Packs the biases, each row's weights and the factors. SMMLAR needs the sums doubled."""
        taps = [tap or 0 for word in _RowLayout.of(window).weight_words for tap in word]
        weights = 2 * layer.filters[:, :, taps, 0].astype(np.int16)
        parts = zip(2 * layer.biases, weights, layer.factors, strict=True)
        return np.stack([as_words(*channel) for channel in parts])

    @property
    def _layout(self) -> _RowLayout:
        return _RowLayout.of(self.window)

    @property
    def _row_step(self) -> int:
        """The bytes of the plane between the windows of one output row and the next."""
        return 2 * self.window.row_axis.stride * self._layout.pitch

    @classmethod
    def weight_words(cls, layer: ChannelParams, words: int) -> WeightWords:
        return WeightWords(
            layer.biases[0].size, words - layer.factors.shape[1], DType.INT16, shift=1
        )

    def plane_for(self, rows: int) -> View:
        return View.scratch(DType.INT16, (self.window.row_axis.reach(rows), self._layout.pitch))

    def row_groups(self) -> Sequence[RowGroup]:
        return [RowGroup(0, 1, self._layout.left, self._layout.pitch)]

    def clear(self, builder: KernelBuilder) -> None:
        if not self.window.padding.is_empty:
            fill, plane = builder.pointer(self.fill).load().to(I16), builder.pointer(self.plane)
            for first, count in builder.sweep(0, self.plane.size_in_bytes // 2, 8):
                into: Pointer = plane + first
                for offset in range(count):
                    (into + offset).store(fill)

    def copy_routine(self) -> Routine:
        a = Assembler("widen", "Copies one channel to a plane.", "plane", "image", "rows")
        *_, height, width, _ = shape_hint(self.window.image.shape)
        group, rows = min(_GROUPED_COPIES // width, height // _GROUPED_SHARE), R[2]
        if group < 2:
            with a.repeat(rows):
                self._copy_rows(a, 1)
            return a.finish()
        a("subs", rows, rows, group)
        with a.skipped_if("lo"):
            top = a.label()
            self._copy_rows(a, group)
            a("subs", rows, rows, group)
            a("bhs", top)
        a("adds", rows, rows, group)
        with a.skipped_if("eq"), a.repeat(rows):
            self._copy_rows(a, 1)
        return a.finish()

    def _copy_rows(self, a: Assembler, rows: int) -> None:
        *_, height, width, depth = shape_hint(self.window.image.shape)
        pixel_bytes, pitch = depth * self.element_bytes, self._layout.pitch
        is_looped = width >= 2 * _UNROLLED_COPIES
        # More registers make longer runs of loads, but a small plane does not repay saving them.
        is_small = height * width <= _SMALL_PLANE and not is_looped
        pool = (R[3], R[12], LR) if is_small else (*R[3:8], R[12])
        for columns in a.pieces(width, _UNROLLED_COPIES if is_looped else width, LR):
            with scheduled(a, pool) as block:
                plane, image = Cursor(block, R[0], CORE_REACH), Cursor(block, R[1], CORE_REACH)
                for row, column in np.ndindex(rows, columns):
                    source = image.near((row * width + column) * pixel_bytes)
                    pixel = block.load(source, f"ldrs{self.size_suffix}")
                    block("strh", pixel, plane.near(2 * (row * pitch + column)))
                image.next_origin(rows * columns * pixel_bytes)
                plane.next_origin(2 * (columns if is_looped else rows * pitch))
        if is_looped:
            a.offset(R[0], R[0], 2 * (pitch - width))

    def filter_routine(self) -> Routine:
        a = Assembler("filter", "One channel's rows.", "plane", "params", "output", "rows")
        *_, width, channels = shape_hint(self.epilogue.output.shape)
        most = self._layout.max_columns
        # Each tile must start on a word of the plane.
        tile = width if width <= most else most - most % 2
        # A tile starts within the plane's first row, so one end address serves every tile.
        a.constant(R[12], self._row_step)
        a("mla", R[3], R[3], R[12], _PLANE)
        saved = frozenset((R[3],) if tile == width else (_PLANE, _OUTPUT, R[3], LR))
        for columns in a.pieces(width, tile, LR):
            a("push", saved)
            top = a.label()
            self._tile(a, columns, Address(SP, 4 * sorted(saved).index(R[3])))
            a("blo", top)
            a("pop", saved)
            if tile < width:
                a.offset(_PLANE, _PLANE, 2 * columns * self.window.column_axis.stride)
                a.offset(_OUTPUT, _OUTPUT, columns * channels * self.element_bytes)
        return a.finish()

    def _tile(self, a: Assembler, columns: int, plane_end: Address) -> None:
        """Computes some columns of one row, and compares the next row's address with the end."""
        layout, accumulators = self._layout, _FREE[-columns:]
        biases = [layout.biases.index(layout.skipped_taps(column)) for column in range(columns)]
        # A bias is held in the last of its columns' accumulators, which is the last to be set.
        holders = dict(zip(biases, accumulators, strict=True))
        for number, holder in holders.items():
            a("ldr", holder, Address(_PARAMS, 4 * number))
        with scheduled(a, _FREE[:-columns]) as block:
            plane = Cursor(block, _PLANE, CORE_REACH)
            offset = self._accumulate(block, plane, accumulators, [holders[n] for n in biases])
            factors = [block.load(Address(_PARAMS, offset + 4 * n)) for n in range(3)]
            spare = block.temporary()
            for accumulator in accumulators:
                self.requant.on_scalar(block, accumulator, factors, spare)
            self._store(block, accumulators)
            plane.next_origin(self._row_step)
            block("cmp", _PLANE, block.load(plane_end))

    def _accumulate(
        self,
        block: LoadScheduler,
        plane: Cursor,
        accumulators: Sequence[Register],
        biases: Sequence[Register],
    ) -> int:
        """Returns the offset of the parameters that follow the weights."""
        layout, row_axis = self._layout, self.window.row_axis
        tap_pairs = [layout.pairs(column) for column in range(len(accumulators))]
        addends, offset = list(biases), 4 * len(layout.biases)
        for row in range(row_axis.taps):
            weights = {}
            for taps in layout.weight_words:
                weights[taps], offset = block.load(Address(_PARAMS, offset)), offset + 4
            for word in sorted({word for pairs in tap_pairs for word in pairs}):
                x = block.load(plane.near(2 * row * row_axis.dilation * layout.pitch + 4 * word))
                for column, accumulator in enumerate(accumulators):
                    if pair := tap_pairs[column].get(word):
                        _multiply(block, accumulator, x, pair, weights, addends[column])
                        addends[column] = accumulator
        return offset

    def _store(self, a: Assembler, accumulators: Sequence[Register]) -> None:
        _, row_bytes, pixel_bytes, _ = (
            stride * self.element_bytes for stride in shape_hint(self.epilogue.output.strides)
        )
        results, store = Cursor(a, _OUTPUT, CORE_REACH), f"str{self.size_suffix}"
        # The first result goes last if its store can move on to the next row.
        is_short = row_bytes <= _MAX_POST_INDEX
        for column in range(int(is_short), len(accumulators)):
            a(store, accumulators[column], results.near(column * pixel_bytes))
        if is_short:
            a(store, accumulators[0], results.then(row_bytes))
        results.next_origin(row_bytes)


def _multiply(
    a: Assembler,
    accumulator: Register,
    x: Register,
    taps: _Pair,
    weights: dict[_Pair, Register],
    addend: Register,
) -> None:
    if None not in taps:
        a("smlad", accumulator, x, weights[taps], addend)
        return
    # A lone tap takes SMLABB, SMLABT, SMLATB or SMLATT, by the halves that hold its two operands.
    half = int(taps[0] is None)
    word = next(word for word in weights if taps[half] in word)
    a(f"smla{'bt'[half]}{'bt'[word.index(taps[half])]}", accumulator, x, weights[word], addend)
