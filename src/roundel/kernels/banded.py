"""Fuses several kernels into one that runs them alternately, a band of rows at a time.

This is row-wise fusion with line buffers. Only a few rows of each intermediate image exist, so
they stay in cache; those that the next band needs again slide to the start of the buffer. Any range
of the last kernel's rows can be computed alone, so threads share only the input and the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim, Tensor
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.row_footprint import RowWindow
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value, Variable, maximum, minimum
from roundel.ops.core.shapes import WindowAxis


@dataclass(frozen=True)
class _LineBuffer:
    #: Addressed as if the whole image were in the buffer, which has room for `capacity` rows.
    image: View
    axis: WindowAxis
    top_padding: int
    capacity: int
    #: The number of border elements before the first row.
    lead: int
    #: The value of the border, if the image has one.
    fill: View | None

    @classmethod
    def of(cls, window: RowWindow, capacity: int) -> "_LineBuffer":
        image, border = window.image, window.image.border
        lead = require_static(image.offset) - border.top * window.pitch
        buffer = Tensor("", image.dtype, (lead + capacity * window.pitch,))
        fill = None if border.is_empty else image.stored_constant(border.fill)
        in_buffer = replace(image, buffer=buffer, offset=lead)
        return cls(in_buffer, window.axis, window.top_padding, capacity, lead, fill)

    @property
    def window(self) -> RowWindow:
        return RowWindow(self.image, self.axis, self.top_padding)

    def fill_side_borders(self, builder: KernelBuilder) -> None:
        if self.fill is None:
            return
        pitch = self.window.pitch
        fill, first = builder.pointer(self.fill).load(), builder.pointer(self.image)
        used = require_static(self.image.shape[-2] * self.image.shape[-1])
        copy_run(builder, first + -self.lead, fill, self.lead)
        with builder.loop(0, self.capacity) as row:
            copy_run(builder, first + row * pitch + used, fill, pitch - used)

    def slide_to(
        self, builder: KernelBuilder, held: Sequence[Variable], low: Value, high: Value
    ) -> Value:
        """Makes room for the rows from low to high, and returns the first that is missing.

        The two variables of `held` bound the rows that are in the buffer, and are updated.
        """
        pitch, height = self.window.pitch, self.window.height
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
            return view if line is None else replace(view, buffer=line.buffer, offset=line.offset)

        return cls(map_views(tuple(stages), redirect), tuple(lines), band)

    @property
    def rows(self) -> Dim:
        return self.stages[-1].rows

    @property
    def grain(self) -> int:
        return self.band

    def emit(self, builder: KernelBuilder) -> None:
        # Each line buffer starts with an empty range of rows, far above the image.
        nowhere = builder.index(-(2**30))
        held = [[builder.variable(nowhere) for _ in range(2)] for _ in self.lines]
        for line in self.lines:
            line.fill_side_borders(builder)
        with builder.loop(builder.start, builder.stop, self.band) as first:
            # Going back from the last stage, find the rows that each stage must compute.
            ranges = [
                (builder.index(first), minimum(builder.index(first) + self.band, builder.stop))
            ]
            shifts: dict[View, Index] = {}
            for line, rows in zip(self.lines[::-1], held[::-1], strict=True):
                window = line.window
                low, high = window.input_rows(*ranges[0])
                start = minimum(maximum(line.slide_to(builder, rows, low, high), 0), window.height)
                ranges.insert(0, (start, maximum(minimum(high, window.height), start)))
                shifts[line.image] = low * -window.pitch
            for stage, (start, stop) in zip(self.stages, ranges, strict=True):
                with builder.when(start < stop), builder.part(start, stop, shifts):
                    stage.emit(builder)


def line_buffer_rows(windows: Sequence[RowWindow], band: int) -> list[int]:
    """Returns how many rows each line buffer must hold, wherever the last stage's band starts."""
    rows = [band]
    for window in reversed(windows):
        rows.insert(0, window.axis.reach(rows[0]))
    return rows[:-1]
