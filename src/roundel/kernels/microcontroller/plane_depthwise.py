"""Runs depthwise convolution by one channel, or one vector of channels, at a time.

The channel is first copied into a small padded plane. Its weights and requantization constants then
serve every pixel, all inputs are at short fixed offsets, and the output may overwrite the input.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import ceil_div, shape_hint
from roundel.kernels.conv.plane_bands import PlaneBands
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View, require_static
from roundel.lang import I32, Index, Pointer, Value, Variable, maximum, minimum
from roundel.lang.targets import Target
from roundel.lang.targets.cortex_m import Armv6M
from roundel.lang.targets.microcontroller import Microcontroller

#: The widest tile, and the most taps that are unrolled. Both bound the code's size.
_MAX_COLUMNS, _UNROLLED_TAPS = 6, 9
#: The registers for an input, a product and the epilogue's constants.
_OTHER_REGISTERS = 8
_UNROLLED_COPIES = 8


def _tile_columns(isa: Microcontroller, width: int) -> int:
    """Divides a row into tiles of nearly equal width, whose accumulators fit the registers."""
    most = min(isa.registers - (4 if isa.lanes > 1 else 2), _MAX_COLUMNS)
    return ceil_div(width, ceil_div(width, most))


@dataclass(frozen=True)
class PlaneDepthwise(PlaneBands):
    """The plane is [row, column, lane]."""

    #: [block of channels, filter row, filter column, lane]
    weights: View
    bias: View | None

    band_cost = 2
    copy_share = 0.1

    @classmethod
    def of(
        cls,
        target: Target,
        window: Window,
        operands: GemmOperands,
        make_epilogue: Callable[[Expression], Epilogue],
    ) -> Self:
        lanes, image = target.isa.lanes, window.image
        # Armv6-M loads a byte at a fixed offset only if it is unsigned.
        unsigned = isinstance(target.isa, Armv6M) and image.dtype is DType.INT8
        plane = View.scratch(image.dtype, (0, 0, lanes), stored_unsigned=unsigned)
        bias, expression = operands.fold_zero_points(target, plane.stored_offset)
        filters = operands.filters[..., 0]
        padded = np.pad(filters, [(0, -len(filters) % lanes), (0, 0), (0, 0)])
        weights = padded.reshape(-1, lanes, *filters.shape[1:]).transpose(0, 2, 3, 1)
        kernel = cls(
            window.without_fill(),
            make_epilogue(expression),
            plane.stored_constant(window.padding.fill),
            plane,
            View.constant(np.ascontiguousarray(weights)),
            bias,
        )
        return kernel.within(target.options.cache_bytes)

    def plane_for(self, rows: int) -> View:
        window, plane = self.window, self.plane
        shape = window.row_axis.reach(rows), self.padded_width, plane.shape[2]
        return View.scratch(plane.dtype, shape, stored_unsigned=plane.stored_unsigned)

    def emit_band(
        self, builder: KernelBuilder, batch: list[Index], row: Index, rows: Index
    ) -> None:
        window, lanes = self.window, builder.isa.lanes
        _, height, _, depth = shape_hint(window.image.shape)
        channels = require_static(self.epilogue.output.shape[3])
        top = row * window.row_axis.stride - window.padding.top
        bottom = minimum(top + (rows - 1) * window.row_axis.stride + window.row_axis.span, height)
        if not window.padding.is_empty:
            fill = builder.pointer(self.fill).load().splat(lanes)
            with builder.loop(0, self.plane.size_in_bytes // fill.type.bytes) as place:
                (builder.pointer(self.plane) + place * lanes).store(fill)
        for channel, length in builder.sweep(0, channels, lanes):
            block = ChannelBlock(0, length, lanes)
            with builder.loop(maximum(top, 0), bottom) as y:
                source = [*batch, y, 0, channel // (channels // depth)]
                into = builder.pointer(self.plane, [y - top, window.padding.left])
                self._copy_row(builder, into, builder.pointer(window.image, source), block)
            self._filter(builder, [*batch, row, 0, channel], rows, block)

    def _copy_row(
        self, builder: KernelBuilder, into: Pointer, source: Pointer, block: ChannelBlock
    ) -> None:
        *_, width, depth = shape_hint(self.window.image.shape)
        for first, count in builder.sweep(0, width, _UNROLLED_COPIES):
            start, origin = into + first * block.lanes, source + first * depth
            for column in range(count):
                value = (origin + column * depth).load(block.length, block.lanes)
                if self.plane.stored_unsigned:
                    value = value.bitcast(into.element) + UNSIGNED_OFFSET
                (start + column * block.lanes).store(value)

    def _filter(
        self, builder: KernelBuilder, origin: list[Index], rows: Index, block: ChannelBlock
    ) -> None:
        """Emits the loops over the tiles of one band and channel. A tile is part of one row."""
        window, isa = self.window, builder.isa
        assert isinstance(isa, Microcontroller)
        *batch, first_row, _, channel = origin
        width = require_static(window.outputs[1])
        columns = _tile_columns(isa, width)
        first = builder.pointer(self.weights, [channel // block.lanes])
        taps = window.row_axis.taps * window.column_axis.taps
        registers = isa.float_registers if self.plane.element.is_float else isa.registers
        resident = []
        if taps <= min(registers - columns - _OTHER_REGISTERS, _UNROLLED_TAPS):
            resident = [_load(first + tap * block.lanes, block) for tap in range(taps)]
        with builder.loop(0, rows) as row:
            for column, count in builder.sweep(0, width, columns):
                (bias,) = self.load_bias(builder, self.bias, I32, channel, [block])
                sums = [builder.variable(bias) for _ in range(count)]
                place = row * window.row_axis.stride, column * window.column_axis.stride
                corner = builder.pointer(self.plane, place)
                self._accumulate(builder, sums, corner, first, resident, block)
                output = [*batch, first_row + row, column, channel]
                EpilogueWriter(builder, self.epilogue, output).write(
                    [OutputVector((n,), block, total.value) for n, total in enumerate(sums)]
                )

    def _accumulate(
        self,
        builder: KernelBuilder,
        sums: Sequence[Variable],
        corner: Pointer,
        first: Pointer,
        resident: Sequence[Value],
        block: ChannelBlock,
    ) -> None:
        """Adds every tap to a tile. The weights are at `first`, unless they are `resident`."""
        row_axis, column_axis = self.window.row_axis, self.window.column_axis
        pitch, taps = require_static(self.plane.strides[0]) * row_axis.dilation, column_axis.taps
        unrolled = row_axis.taps if row_axis.taps * taps <= _UNROLLED_TAPS else 1
        # Taps that are held together share their inputs. On Armv6-M a product destroys its input.
        spare = 1 if isinstance(builder.isa, Armv6M) else builder.isa.registers - len(sums) - 1
        together = taps if resident else min(spare, taps)
        with builder.loop(0, row_axis.taps, unrolled) as start:
            inputs, weights = corner + start * pitch, first + start * (taps * block.lanes)
            for row, left in itertools.product(range(unrolled), range(0, taps, together)):
                uses: dict[int, list[tuple[Variable, Value]]] = {}
                for tap in range(left, min(left + together, taps)):
                    number = row * taps + tap
                    weight = (
                        resident[number]
                        if resident
                        else _load(weights + number * block.lanes, block)
                    )
                    for column, total in enumerate(sums):
                        place = column * column_axis.stride + tap * column_axis.dilation
                        uses.setdefault(place, []).append((total, weight))
                for place in sorted(uses):
                    x = _load(inputs + (row * pitch + place * block.lanes), block)
                    for total, weight in uses[place]:
                        total.value = x.muladd(weight, total.value)
                        builder.schedule_barrier(total.value)


def _load(address: Pointer, block: ChannelBlock) -> Value:
    loaded = address.load(block.lanes)
    return loaded if loaded.type.is_float else loaded.to(I32)
