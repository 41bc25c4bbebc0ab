"""Implements depthwise convolution on SMLAD, which applies two taps to two pixels of a plane."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.kernels.cortex_m.channel_planes import PlanarDepthwise, RowGroup
from roundel.kernels.cortex_m.int4_channels import WeightWords
from roundel.kernels.cortex_m.requantize import ChannelParams, as_words
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import I16, Pointer
from roundel.lang.assembly import (
    ALLOCATABLE,
    LR,
    SP,
    Address,
    Assembler,
    Cursor,
    PostIndexed,
    R,
    Register,
    Routine,
)
from roundel.ops.core.shapes import WindowAxis

#: All but the three pointers. The counts of rows and columns wait on the stack.
_FREE = ALLOCATABLE[3:]
#: Of the free registers, two hold inputs, and requantization needs four.
_MAX_COLUMNS = 6
_MAX_WEIGHT_WORDS = 6
_UNROLLED_COPIES = 12
#: The offsets that both LDR and LDRD take, and the longest step that both post-index by.
_LOAD_REACH = range(-255, 1021)
_MAX_POST_INDEX = 255

#: The filter taps that belong to the lower and the upper half of a word.
_Pair: TypeAlias = tuple[int | None, int | None]


def _pairs(column_axis: WindowAxis, column: int) -> dict[int, _Pair]:
    """Maps each word of a plane's row that an output column reads to the taps that apply to it."""
    taps = {
        column * column_axis.stride + tap * column_axis.dilation: tap
        for tap in range(column_axis.taps)
    }
    words = sorted({place // 2 for place in taps})
    return {word: (taps.get(2 * word), taps.get(2 * word + 1)) for word in words}


def _weight_words(column_axis: WindowAxis) -> list[_Pair]:
    """Returns the tap pairs that store one filter row. A lone tap is taken from any of them."""
    tap_pairs = [pair for column in (0, 1) for pair in _pairs(column_axis, column).values()]
    words = list(dict.fromkeys(pair for pair in tap_pairs if None not in pair))
    lone = [tap for tap in range(column_axis.taps) if not any(tap in word for word in words)]
    return [*words, *zip(lone[::2], [*lone[1::2], None], strict=False)]


def fits_registers(window: Window) -> bool:
    return len(_weight_words(window.column_axis)) <= _MAX_WEIGHT_WORDS


@dataclass(frozen=True)
class DspDepthwise(PlanarDepthwise):
    @classmethod
    def packed(cls, window: Window, layer: ChannelParams) -> Array:
        """Packs the bias, each row's weights and the factors. SMMLAR needs the sums doubled."""
        taps = [tap or 0 for word in _weight_words(window.column_axis) for tap in word]
        weights = 2 * layer.filters[:, :, taps, 0].astype(np.int16)
        parts = zip(2 * layer.biases[:, np.newaxis], weights, layer.factors, strict=True)
        return np.stack([as_words(*channel) for channel in parts])

    @property
    def _pitch(self) -> int:
        return self.padded_width + self.padded_width % 2

    @property
    def _row_step(self) -> int:
        """The bytes of the plane between the windows of one output row and the next."""
        return 2 * self.window.row_axis.stride * self._pitch

    @classmethod
    def weight_words(cls, layer: ChannelParams, words: int) -> WeightWords:
        return WeightWords(
            layer.biases[0].size, words - layer.factors.shape[1], DType.INT16, shift=1
        )

    def plane_for(self, rows: int) -> View:
        return View.scratch(DType.INT16, (self.window.row_axis.reach(rows), self._pitch))

    def row_groups(self) -> Sequence[RowGroup]:
        return [RowGroup(0, 1, self.window.padding.left, self._pitch)]

    def clear(self, builder: KernelBuilder) -> None:
        if not self.window.padding.is_empty:
            fill, plane = builder.pointer(self.fill).load().to(I16), builder.pointer(self.plane)
            for first, count in builder.sweep(0, self.plane.size_in_bytes // 2, 8):
                into: Pointer = plane + first
                for offset in range(count):
                    (into + offset).store(fill)

    def copy_routine(self) -> Routine:
        a = Assembler("widen", "Copies one channel to a plane.", "plane", "image", "rows")
        *_, width, depth = shape_hint(self.window.image.shape)
        pixel_bytes = depth * self.element_bytes
        plane, image = Cursor(a, R[0], range(4096)), Cursor(a, R[1], range(4096))
        with a.repeat(R[2]):
            for columns in a.pieces(width, _UNROLLED_COPIES, R[3]):
                # Loads that follow each other take a cycle less.
                for first in range(0, columns, 2):
                    held = dict(zip(range(first, columns), (R[12], LR), strict=False))
                    for column, register in held.items():
                        a(f"ldrs{self.size_suffix}", register, image.near(column * pixel_bytes))
                    for column, register in held.items():
                        a("strh", register, plane.near(2 * column))
                image.next_origin(columns * pixel_bytes)
                plane.next_origin(2 * columns)
            plane.next_origin(2 * (self._pitch - width))
        return a.finish()

    def filter_routine(self) -> Routine:
        a = Assembler("filter", "One channel's rows.", "plane", "params", "output", "rows")
        column_axis = self.window.column_axis
        *_, width, channels = shape_hint(self.epilogue.output.shape)
        most = min(len(_FREE) - 2 - len(_weight_words(column_axis)), _MAX_COLUMNS)
        # Each tile must start on a word of the plane.
        tile = width if width <= most else most - most % 2
        # A tile starts within the plane's first row, so one end address serves every tile.
        a.constant(R[12], self._row_step)
        a("mla", R[3], R[3], R[12], R[0])
        saved = frozenset((R[0], R[2], R[3], LR))
        for columns in a.pieces(width, tile, LR):
            a("push", saved)
            top = a.label()
            self._tile(a, _FREE[:columns], _FREE[columns:])
            a("ldr", R[3], Address(SP, 4 * sorted(saved).index(R[3])))
            a("cmp", R[0], R[3])
            a("blo", top)
            a("pop", saved)
            a.offset(R[0], R[0], 2 * columns * column_axis.stride)
            a.offset(R[2], R[2], columns * channels * self.element_bytes)
        return a.finish()

    def _tile(
        self, a: Assembler, accumulators: Sequence[Register], spare: Sequence[Register]
    ) -> None:
        row_axis, column_axis = self.window.row_axis, self.window.column_axis
        plane, params = Cursor(a, R[0], _LOAD_REACH), R[1]
        stored = _weight_words(column_axis)
        inputs, weights = spare[:2], dict(zip(stored, spare[2:], strict=False))
        tap_pairs = [_pairs(column_axis, column) for column in range(len(accumulators))]
        words = sorted({word for pairs in tap_pairs for word in pairs})
        # The bias is held in the last accumulator, which is the last to be initialized.
        a("ldr", accumulators[-1], Address(params))
        initialized = {accumulators[-1]}
        for row in range(row_axis.taps):
            _load(a, list(weights.values()), params, 4 + 4 * row * len(stored))
            for first in dict.fromkeys(word - word % 2 for word in words):
                here = [word for word in (first, first + 1) if word in words]
                position = 2 * row * row_axis.dilation * self._pitch + 4 * here[0]
                address: Address | PostIndexed = plane.near(position)
                if position == 0 and self._row_step <= _MAX_POST_INDEX:
                    address = plane.then(self._row_step)
                a("ldrd" if len(here) == 2 else "ldr", *inputs[: len(here)], address)
                for word, x in zip(here, inputs, strict=False):
                    for accumulator, pairs in zip(accumulators, tap_pairs, strict=True):
                        if word in pairs:
                            addend = accumulator if accumulator in initialized else accumulators[-1]
                            _multiply(a, accumulator, x, pairs[word], weights, addend)
                            initialized.add(accumulator)
        plane.next_origin(self._row_step)

        _load(a, spare[:3], params, 4 + 4 * row_axis.taps * len(stored))
        output = self.epilogue.output
        results = Cursor(a, R[2], range(4096))
        for accumulator in accumulators:
            self.requant.on_scalar(a, accumulator, spare[:3], spare[3])
        for column, accumulator in enumerate(accumulators):
            place = column * require_static(output.shape[3]) * self.element_bytes
            a(f"str{self.size_suffix}", accumulator, results.near(place))
        results.next_origin(require_static(output.strides[1]) * self.element_bytes)


def _load(a: Assembler, registers: Sequence[Register], base: Register, offset: int) -> None:
    for first in range(0, len(registers), 2):
        pair = registers[first : first + 2]
        a("ldrd" if len(pair) == 2 else "ldr", *pair, Address(base, offset + 4 * first))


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
    half = int(taps[0] is None)
    word = next(word for word in weights if taps[half] in word)
    a(f"smla{'bt'[half]}{'bt'[word.index(taps[half])]}", accumulator, x, weights[word], addend)
