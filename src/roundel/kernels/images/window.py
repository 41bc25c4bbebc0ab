"""Presents a sliding window over padded images, so that no inner loop tests for padding.

An image whose buffer already has a wide enough border is read in place. Otherwise each band of rows
is first copied into padded scratch. That copy also converts the element type, for example to int16
for a target with no int8 dot product. Padding holds the input's zero point.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from roundel.ir import Dim, DType, Shape, dims
from roundel.ir.dims import ceil_div, product, size_hint
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.row_footprint import RowFootprint, RowWindow
from roundel.kernels.view import NO_BORDER, Border, View, require_static
from roundel.lang import (
    F32,
    I8,
    I16,
    U8,
    U16,
    Index,
    Pointer,
    Type,
    Value,
    maximum,
    minimum,
    select,
)
from roundel.lang.targets import Target
from roundel.lang.types import F16
from roundel.ops.core.shapes import Padding, WindowAxis

_STAGED = {I8: DType.INT8, U8: DType.UINT8, I16: DType.INT16, U16: DType.UINT16, F32: DType.FLOAT32}


class Band(NamedTuple):
    """A cache block of one image's output rows, and the address of its first padded input."""

    batch: list[Index]
    first: Index
    end: Index
    corner: Pointer


class PixelCursor:
    """Walks a range of an image's columns in row-major order, with no division and no branch."""

    def __init__(self, builder: KernelBuilder, row: Index, left: Index, right: Index) -> None:
        self._left, self._right = builder.index(left), right
        self._row, self._column = builder.variable(builder.index(row)), builder.variable(self._left)

    def take(self) -> tuple[Value, Value]:
        """Returns the current row and column, and moves to the next pixel."""
        row, column = self._row.value, self._column.value
        wraps = (column + 1).equals(self._right)
        self._row.value = select(wraps, row + 1, row)
        self._column.value = select(wraps, self._left, column + 1)
        return row, column


@dataclass(frozen=True)
class Window:
    """The input of a convolution or pool: its image, filter geometry, padding and bands."""

    #: [*batch, height, width, channels]
    image: View
    #: The height and width of the output.
    outputs: Shape
    row_axis: WindowAxis = WindowAxis(1)
    column_axis: WindowAxis = WindowAxis(1)
    #: For a symbolic size, the most padding that any value of it needs.
    padding: Border = NO_BORDER
    #: The most output rows in a band, or None for all of them.
    band_rows: Dim | None = None
    #: Scratch for the input rows of one band: [height, width, channels].
    staging: View | None = None
    #: What the scratch is padded with, as it is stored there or in the image.
    fill: View | None = None
    #: How much of the padding above and to the left the actual size leaves unused.
    unused_padding: tuple[Dim, Dim] = (0, 0)

    @classmethod
    def over(
        cls,
        image: View,
        outputs: Shape,
        axes: tuple[WindowAxis, WindowAxis],
        padding: Padding,
        extra: Border = NO_BORDER,
    ) -> Window:
        """Returns the window for an image that is padded by `extra`, then as `padding` says."""
        sizes = _with_extra(image.shape[-3:-1], extra)
        rows, columns = (
            axis.most_pads(size, padding)[0] - axis.pads(size, padding)[0]
            for axis, size in zip(axes, sizes, strict=True)
        )
        border = border_for(image.shape[-3:-1], axes, padding, extra)
        return cls(image, outputs, *axes, border, unused_padding=(rows, columns))

    @property
    def top(self) -> Dim:
        """The rows of padding above the image that the first output's window covers."""
        return self.padding.top - self.unused_padding[0]

    @property
    def left(self) -> Dim:
        """The columns of padding before the image that the first output's window covers."""
        return self.padding.left - self.unused_padding[1]

    def without_fill(self) -> Window:
        """Drops the padding's value, for a kernel that takes it as data and so can be shared."""
        return replace(self, padding=self.padding._replace(fill=0))

    def banded(
        self, target: Target, cache_bytes: int, multiple: int, element: Type | None
    ) -> Window:
        """Blocks rows into bands whose input fits the cache, staged as `element` if given."""
        image = self.image
        width = self.column_axis.reach(self.outputs[1])
        element = element or image.element
        row_bytes = dims.maximum(width * size_hint(image.shape[-1]) * element.bytes, 1)
        fitting = (cache_bytes // row_bytes - self.row_axis.span) // self.row_axis.stride + 1
        in_place = image.border.covers(self.padding) and element == image.element
        if not in_place and not target.options.minimize_ram:
            # Each band copies the rows between dilated taps again, which only a long one repays.
            fitting = dims.maximum(
                fitting, 2 * (self.row_axis.span - self.row_axis.taps) // self.row_axis.stride
            )
        # A band that is a little too large costs less than one more band, where sizes are unknown.
        count = fitting // multiple if isinstance(fitting, int) else ceil_div(fitting, multiple)
        return self.with_band_rows(dims.maximum(count, 1) * multiple, element, multiple)

    def with_band_rows(self, rows: Dim, element: Type | None, least: int = 1) -> Window:
        """Blocks rows into bands of `rows`, at `least` so many, staged as `element` if given."""
        image, height = self.image, self.outputs[0]
        element = element or image.element
        whole = isinstance(height, int) and dims.always_at_most(height, dims.maximum(rows, least))
        padding = self.padding._replace(fill=0)
        banded = replace(self, band_rows=None if whole else rows, padding=padding, fill=None)
        if image.border.covers(self.padding) and element == image.element:
            return banded
        padded_width = self.padding.left + image.shape[-2] + self.padding.right
        if whole or not isinstance(rows, int):
            rows = height if whole else dims.minimum(rows, height)
        shape = (self.row_axis.reach(rows), padded_width, image.shape[-1])
        staged = replace(banded, staging=_staging(element, shape))
        fill = self.fill or staged.source.stored_constant(self.padding.fill + staged.stored_offset)
        return staged if self.padding.is_empty else replace(staged, fill=fill)

    def outputs_for(self, threads: int) -> Shape:
        """Returns the height and width of the output that each thread computes."""
        height, width = self.outputs
        is_divided = isinstance(height, int) and self.rows == height
        return ceil_div(require_static(height), threads) if is_divided else height, width

    def with_max_rows(self, rows: int) -> Window:
        """Limits a band to `rows` rows, if that saves scratch."""
        if self.staging is None or rows >= size_hint(self.band_rows or self.outputs[0]):
            return self
        staging = View.scratch(
            self.staging.dtype, (self.row_axis.reach(rows), *self.staging.shape[1:])
        )
        staging = replace(staging, stored_half=self.staging.stored_half)
        return replace(self, band_rows=rows, staging=staging)

    @property
    def row_window(self) -> RowWindow:
        return RowWindow(self.image, self.row_axis, self.top)

    def row_footprints(self) -> RowFootprint:
        """Returns the bytes of the image that each output row reads."""
        return self.row_window.footprint(size_hint(self.outputs[0]))

    @property
    def stored_offset(self) -> int:
        """The value that the kernel reads minus the tensor's value."""
        stored, read = self.image.element, self.source.element
        return self.image.stored_offset + (
            read.limits[0] - stored.limits[0] if read.bits == 8 else 0
        )

    @property
    def source(self) -> View:
        """The view that the kernel reads. Its last three axes are rows, columns and channels."""
        return self.staging or self.image

    @property
    def rows(self) -> Dim:
        return product([*self.image.shape[:-3], self.outputs[0]])

    def offset(self, row: int, column: int) -> Dim:
        """Returns the offset in elements of an input pixel from the window's corner."""
        row_stride, column_stride, _ = self.source.strides[-3:]
        return row * row_stride + column * column_stride

    def corner(self, builder: KernelBuilder, band: Band, row: Index, column: Index) -> Pointer:
        """Returns the address of the top left input in an output pixel's window."""
        row_offset = (row - band.first) * builder.size(self.offset(self.row_axis.stride, 0))
        return (
            band.corner
            + row_offset
            + column * builder.size(self.offset(0, self.column_axis.stride))
        )

    def tap(self, builder: KernelBuilder, corner: Pointer, row: Index, column: Index) -> Pointer:
        """Returns the address of the input under one position of the filter."""
        row_offset = row * builder.size(self.offset(self.row_axis.dilation, 0))
        return (
            corner + row_offset + column * builder.size(self.offset(0, self.column_axis.dilation))
        )

    def bands(
        self, builder: KernelBuilder, span: tuple[Index, Index] | None = None
    ) -> Iterator[Band]:
        """Yields, inside loops, the bands that cover `span` or else the kernel's row range."""
        if self.staging is not None and (self.padding.left or self.padding.right):
            self._fill(builder, builder.pointer(self.staging), product(self.staging.shape))
        for batch, first, end in images_in_range(
            builder, self.image.shape[:-3], self.outputs[0], span
        ):
            if self.band_rows is None:
                yield self._band(builder, batch, first, end)
            else:
                rows = builder.size(self.band_rows)
                for row in _loop_by(builder, first, end, rows):
                    yield self._band(builder, batch, row, minimum(row + rows, end))

    def _band(self, builder: KernelBuilder, batch: list[Index], first: Index, end: Index) -> Band:
        top = first * self.row_axis.stride - builder.size(self.top)
        if self.staging is None:
            return Band(
                batch,
                first,
                end,
                builder.pointer(self.image, [*batch, top, builder.size(-self.left)]),
            )
        height, width, depth = self.image.shape[-3:]
        with builder.loop(
            0, (end - first - 1) * self.row_axis.stride + self.row_axis.span
        ) as staged:
            into = builder.pointer(self.staging, [staged, self.padding.left])
            row = builder.index(top + staged)
            with builder.when((row >= 0) & (row < builder.size(height))):
                self._stage_row(builder, into, builder.pointer(self.image, [*batch, row]))
            if self.padding.top or self.padding.bottom:
                with builder.otherwise():
                    self._fill(builder, into, width * depth)
        corner = builder.pointer(self.staging) + builder.size(self.unused_padding[1] * depth)
        return Band(batch, first, end, corner)

    def _stage_row(self, builder: KernelBuilder, into: Pointer, row: Pointer) -> None:
        """Copies a row of the image, whose pixels lie apart if it is a slice of a deeper one."""
        (width, depth), step = self.image.shape[-2:], self.image.strides[-2]
        if width == 1 or step == depth:
            copy_run(builder, into, row, builder.size(width * depth))
            return
        with builder.loop(0, builder.size(width)) as column:
            length = builder.size(depth)
            copy_run(builder, into + column * length, row + column * builder.size(step), length)

    def _fill(self, builder: KernelBuilder, pointer: Pointer, length: Dim) -> None:
        assert self.fill is not None
        copy_run(builder, pointer, builder.pointer(self.fill).load(), builder.size(length))


def _staging(element: Type, shape: Shape) -> View:
    if element == F16:
        return View.scratch(DType.FLOAT16, shape).as_half()
    return View.scratch(_STAGED[element], shape)


def _with_extra(sizes: Shape, extra: Border) -> Shape:
    return sizes[0] + extra.top + extra.bottom, sizes[1] + extra.left + extra.right


def border_for(
    sizes: Shape, axes: tuple[WindowAxis, WindowAxis], padding: Padding, extra: Border = NO_BORDER
) -> Border:
    """Returns the most padding that a window reads around an image of this height and width."""
    (top, bottom), (left, right) = (
        axis.most_pads(size, padding)
        for axis, size in zip(axes, _with_extra(sizes, extra), strict=True)
    )
    return Border(
        top + extra.top, bottom + extra.bottom, left + extra.left, right + extra.right, extra.fill
    )


def _loop_by(builder: KernelBuilder, start: Index, stop: Index, step: Index) -> Iterator[Index]:
    """Yields the counter of a loop whose positive step may be known only at run time."""
    if isinstance(step, int):
        with builder.loop(start, stop, step) as counter:
            yield counter
        return
    position = builder.variable(builder.index(start))
    with builder.while_(lambda: position.value < stop):
        yield position.value
        position.value += step


def images_in_range(
    builder: KernelBuilder, batch_shape: Shape, height: Dim, span: tuple[Index, Index] | None = None
) -> Iterator[tuple[list[Index], Index, Index]]:
    """Yields, inside a loop over the batch, each image's position and its range of rows."""
    start, stop = span or (builder.start, builder.stop)
    if product(batch_shape) == 1:
        yield [0] * len(batch_shape), start, stop
        return
    rows = maximum(builder.size(height), 1)
    with builder.loop(builder.index(start) // rows, (stop + (rows - 1)) // rows) as image:
        before = image * rows
        first, end = maximum(start - before, 0), minimum(stop - before, rows)
        yield builder.unravel(image, batch_shape), first, end
