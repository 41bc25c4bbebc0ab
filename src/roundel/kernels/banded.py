"""Fuses several kernels into one that runs them alternately, a band of rows at a time.

This is row-wise fusion with line buffers. Only a few rows of each intermediate image exist, so
they stay in cache; those that the next band needs again slide to the start of the buffer. Any range
of the last kernel's rows can be computed alone, so threads share only the input and the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim, Tensor
from roundel.ir.dims import product
from roundel.kernels.copy import copy_run
from roundel.kernels.images.window import images_in_range
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.row_footprint import RowWindow
from roundel.kernels.view import View
from roundel.lang import Index, Value, Variable, maximum, minimum
from roundel.ops.core.shapes import WindowAxis


@dataclass(frozen=True)
class _LineBuffer:
    #: Addressed as if the whole image were in the buffer, which has room for `capacity` rows.
    image: View
    axis: WindowAxis
    top_padding: Dim
    capacity: int
    #: The number of border elements before the first row.
    lead: Dim
    #: The value of the border, if the image has one.
    fill: View | None

    @classmethod
    def of(cls, window: RowWindow, capacity: int) -> "_LineBuffer":
        image, border = window.image, window.image.border
        lead = image.offset - border.top * window.pitch
        buffer = Tensor("", image.dtype, (lead + capacity * window.pitch,))
        fill = None if border.is_empty else image.stored_constant(border.fill)
        # The images of a batch take turns in the buffer.
        strides = (*[0] * (image.rank - 3), *image.strides[-3:])
        in_buffer = replace(image, buffer=buffer, offset=lead, strides=strides)
        return cls(in_buffer, window.axis, window.top_padding, capacity, lead, fill)

    @property
    def window(self) -> RowWindow:
        return RowWindow(self.image, self.axis, self.top_padding)

    def fill_side_borders(self, builder: KernelBuilder) -> None:
        if self.fill is None:
            return
        pitch, lead = builder.size(self.window.pitch), builder.size(self.lead)
        fill, first = builder.pointer(self.fill).load(), builder.pointer(self.image)
        used = builder.size(self.image.shape[-2] * self.image.shape[-1])
        copy_run(builder, first + -lead, fill, lead)
        with builder.loop(0, self.capacity) as row:
            copy_run(builder, first + row * pitch + used, fill, pitch - used)

    def slide_to(
        self, builder: KernelBuilder, held: Sequence[Variable], low: Value, high: Value
    ) -> Value:
        """Makes room for the rows from low to high, and returns the first that is missing.

        The two variables of `held` bound the rows that are in the buffer, and are updated.
        """
        pitch, height = builder.size(self.window.pitch), builder.size(self.window.height)
        base, end = (variable.value for variable in held)
        first = builder.pointer(self.image)
        if self.axis.span > self.axis.stride:
            with builder.loop(low, end) as row:
                into, source = (first + (row - origin) * pitch for origin in (low, base))
                copy_run(builder, into, source, pitch)
        missing = maximum(end, low)
        if self.fill is not None:
            with (
                builder.loop(missing, high) as row,
                builder.when((builder.index(row) < 0) | (builder.index(row) >= height)),
            ):
                fill = builder.pointer(self.fill).load()
                copy_run(builder, first + (row - low) * pitch, fill, pitch)
        held[0].value, held[1].value = low, maximum(high, missing)
        return missing


@dataclass(frozen=True)
class Banded(Kernel):
    """A chain of kernels with a line buffer between each and the next."""

    stages: tuple[Kernel, ...]
    lines: tuple[_LineBuffer, ...]
    #: How many rows the last kernel computes at a time.
    band: int

    @classmethod
    def of(cls, stages: Sequence[Kernel], windows: Sequence[RowWindow], band: int) -> "Banded":
        """Each of `windows` says how a stage reads the output of the stage before it."""
        lines = list(map(_LineBuffer.of, windows, line_buffer_rows(windows, band)))
        storage = {w.image.buffer: line.image for w, line in zip(windows, lines, strict=True)}

        def redirect(view: View) -> View:
            line = storage.get(view.buffer)
            if line is None:
                return view
            moved = replace(view, buffer=line.buffer, offset=line.offset)
            return moved if product(line.shape[:-3]) == 1 else replace(moved, strides=line.strides)

        return cls(map_views(tuple(stages), redirect), tuple(lines), band)

    @property
    def rows(self) -> Dim:
        return self.stages[-1].rows

    @property
    def grain(self) -> int:
        return self.band

    def emit(self, builder: KernelBuilder) -> None:
        images = product(self.lines[0].image.shape[:-3])
        for (image,), first, end in images_in_range(builder, (images,), self.rows // images):
            self._emit_image(builder, image, first, end, self.rows // images)

    def _emit_image(
        self, builder: KernelBuilder, image: Index, first_row: Index, end: Index, output_height: Dim
    ) -> None:
        # Each line buffer starts with an empty range of rows, far above the image.
        nowhere = builder.index(-(2**30))
        held = [[builder.variable(nowhere) for _ in range(2)] for _ in self.lines]
        for line in self.lines:
            line.fill_side_borders(builder)
        heights = [*(line.window.height for line in self.lines), output_height]
        with builder.loop(first_row, end, self.band) as first:
            # Going back from the last stage, find the rows that each stage must compute.
            ranges = [(builder.index(first), minimum(builder.index(first) + self.band, end))]
            shifts: dict[View, Index] = {}
            for line, rows in zip(self.lines[::-1], held[::-1], strict=True):
                window = line.window
                height = builder.size(window.height)
                low, high = window.input_rows(*ranges[0], builder.size(window.top_padding))
                start = minimum(maximum(line.slide_to(builder, rows, low, high), 0), height)
                ranges.insert(0, (start, maximum(minimum(high, height), start)))
                shifts[line.image] = low * builder.size(-window.pitch)
            for stage, (start, stop), rows_each in zip(self.stages, ranges, heights, strict=True):
                before = image * builder.size(rows_each)
                with (
                    builder.when(start < stop),
                    builder.part(start + before, stop + before, shifts),
                ):
                    stage.emit(builder)


def line_buffer_rows(windows: Sequence[RowWindow], band: int) -> list[int]:
    """Returns how many rows each line buffer must hold, wherever the last stage's band starts."""
    rows = [band]
    for window in reversed(windows):
        rows.insert(0, window.axis.reach(rows[0]))
    return rows[:-1]
