"""Runs convolution by partial im2col: it copies a few pixels' windows into contiguous patches.

Only one tile's patches exist at a time, so the scratch is small. A 1×1 layer needs no copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Array, Dim
from roundel.ir.dims import ceil_div, shape_hint, size_hint
from roundel.kernels.images.window import Window
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View, require_static
from roundel.lang import I8, Index, Pointer, maximum, minimum
from roundel.ops.core.shapes import WindowAxis

_MAX_PIXELS = 3
#: The loads and stores that a copy may take before it becomes a loop.
_UNROLLED_COPIES = 12


def pixels_in_tile(window: Window) -> int:
    return min(size_hint(window.rows * window.outputs[1]), _MAX_PIXELS)


def in_steps(filters: Array, step: int) -> Array:
    """Reshapes filters to [channel, K step, depth], padding the last step with zeros."""
    flat = filters.reshape(len(filters), -1)
    return np.pad(flat, [(0, 0), (0, -flat.shape[1] % step)]).reshape(len(flat), -1, step)


def patch_scratch(window: Window, depth: int) -> View | None:
    """Returns the im2col buffer for one tile, or None if the image can be read in place."""
    axes = window.row_axis, window.column_axis
    as_stored = all((axis.taps, axis.stride) == (1, 1) for axis in axes)
    if as_stored and window.padding.is_empty and window.image.shape[-1] == depth:
        return None
    return View.scratch(window.image.dtype, (pixels_in_tile(window), depth))


@dataclass(frozen=True)
class Im2colConvolution(Windowed):
    """The loop over tiles of pixels, which gathers patches and calls a subclass's `multiply`.

    Images are dense. Tiles run on from row to row, and the last one backs up to stay whole.
    """

    #: The im2col buffer: [pixel, the window's elements and then padding].
    patches: View | None
    #: The input's zero point, as the byte that padding is filled with.
    fill: View

    @property
    def pixels(self) -> int:
        return pixels_in_tile(self.window)

    @property
    def _width(self) -> int:
        return require_static(self.window.outputs[1])

    @property
    def rows(self) -> Dim:
        """A row that is narrower than a tile cannot be computed alone."""
        return self.window.rows if self._width >= self.pixels else 1

    def row_footprints(self) -> list[RowFootprint]:
        return super().row_footprints() if self.rows == self.window.rows else []

    def relative_cost(self, rows: int) -> float:
        return ceil_div(rows * self._width, self.pixels) * self.pixels / self._width

    def emit(self, builder: KernelBuilder) -> None:
        output = self.epilogue.output
        for first in self.tiles(builder, builder.start, builder.stop):
            results = builder.pointer(output) + first * require_static(output.shape[-1])
            self.multiply(builder, self.patches_from(builder, first), results)

    def tiles(self, builder: KernelBuilder, start: Index, stop: Index) -> Iterator[Index]:
        """Yields, inside a loop over a range of rows, the number of each tile's first pixel."""
        per_row = prod(shape_hint(self.epilogue.output.shape[:-1])) // require_static(self.rows)
        end = stop * per_row
        with builder.loop(start * per_row, end, self.pixels) as wanted:
            yield minimum(wanted, end - self.pixels) if per_row % self.pixels else wanted

    def patches_from(self, builder: KernelBuilder, first: Index) -> Pointer:
        """Returns the patches from a pixel on, after gathering as many as the scratch holds."""
        image, shape = self.window.image, shape_hint(self.epilogue.output.shape[:-1])
        if self.patches is None:
            return builder.pointer(image) + first * require_static(image.shape[-1])
        with builder.loop(0, require_static(self.patches.shape[0])) as pixel:
            patch = builder.pointer(self.patches, [pixel])
            self._gather(builder, patch, builder.unravel(first + pixel, shape))
        return builder.pointer(self.patches)

    def multiply(self, builder: KernelBuilder, patches: Pointer, output: Pointer) -> None:
        raise NotImplementedError

    def _gather(self, builder: KernelBuilder, patch: Pointer, position: list[Index]) -> None:
        window = self.window
        *batch, row, column = position
        height, width, _ = shape_hint(window.image.shape[-3:])
        top = builder.index(row * window.row_axis.stride - window.padding.top)
        left = builder.index(column * window.column_axis.stride - window.padding.left)
        if window.padding.is_empty:
            self._gather_inside(builder, patch, [*batch, top, left])
            return
        if window.row_axis.span > height or window.column_axis.span > width:
            self._gather_at_edge(builder, patch, [*batch, top, left])
            return
        inside = (top >= 0) & (top <= height - window.row_axis.span)
        with builder.when(inside & (left >= 0) & (left <= width - window.column_axis.span)):
            self._gather_inside(builder, patch, [*batch, top, left])
        with builder.otherwise():
            self._gather_at_edge(builder, patch, [*batch, top, left])

    def _gather_inside(self, builder: KernelBuilder, patch: Pointer, corner: list[Index]) -> None:
        window = self.window
        depth = require_static(window.image.shape[-1])
        runs = 1 if window.column_axis.dilation == 1 else window.column_axis.taps
        length = window.column_axis.taps * depth // runs
        source = builder.pointer(window.image, corner)
        copies = len(_pieces(builder, length * source.element.bytes))
        together = max(_UNROLLED_COPIES // copies, 1) if runs == 1 else 1
        for first, count in builder.sweep(0, window.row_axis.taps, together):
            with builder.loop(0, runs) as run:
                into = patch + (first * runs + run) * length
                origin = window.tap(builder, source, first, run)
                for row in range(count):
                    _copy(builder, into + row * length, window.tap(builder, origin, row, 0), length)

    def _gather_at_edge(self, builder: KernelBuilder, patch: Pointer, corner: list[Index]) -> None:
        window = self.window
        assert self.patches is not None
        *batch, top, left = corner
        height, width, depth = shape_hint(window.image.shape[-3:])
        patch_bytes = self.patches.at(0).size_in_bytes
        unit = _pieces(builder, patch_bytes)[0][1]
        fill = builder.pointer(self.fill).load().splat(unit)
        for start, span in builder.sweep(0, patch_bytes, unit * _UNROLLED_COPIES):
            into = patch.to(I8) + start
            for offset in range(0, span, unit):
                (into + offset).store(fill)
        rows = _taps_inside(top, window.row_axis, height)
        columns = _taps_inside(left, window.column_axis, width)
        with builder.loop(*rows) as row, builder.loop(*columns) as column:
            pixel = (
                top + row * window.row_axis.dilation,
                left + column * window.column_axis.dilation,
            )
            into = patch + (row * window.column_axis.taps + column) * depth
            _copy(builder, into, builder.pointer(window.image, [*batch, *pixel]), depth)


def _taps_inside(first: Index, axis: WindowAxis, length: int) -> tuple[Index, Index]:
    """Returns the range of taps that fall inside the image, when tap 0 is at pixel `first`."""
    start, stop = (maximum(edge - first, 0) + (axis.dilation - 1) for edge in (0, length))
    return start // axis.dilation, minimum(stop // axis.dilation, axis.taps)


def _pieces(builder: KernelBuilder, length: int) -> list[tuple[int, int]]:
    """Returns the (offset, size) of the fewest equal accesses that cover a run. Two may overlap."""
    size = next(n for n in (4 * builder.isa.lanes, 4, 1) if n <= length)
    return [(min(offset, length - size), size) for offset in range(0, length, size)]


def _copy(builder: KernelBuilder, destination: Pointer, source: Pointer, length: int) -> None:
    destination, source, length = destination.to(I8), source.to(I8), length * source.element.bytes
    for start, span in builder.sweep(0, length, _pieces(builder, length)[0][1] * _UNROLLED_COPIES):
        into, origin = destination + start, source + start
        for offset, size in _pieces(builder, span):
            (into + offset).store((origin + offset).load(size))
