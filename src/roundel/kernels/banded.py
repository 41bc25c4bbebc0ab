"""Kernels that take turns, a band of rows each, so that what lies between them stays in cache.

Only a few rows of such a tensor exist, in a line buffer. Those that the next band needs again
slide to its start. Any range of the last kernel's rows can be computed alone, so threads share
nothing but the chain's two ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from roundel.ir import Dim, Tensor
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value, Variable, maximum, minimum
from roundel.ops.core.shapes import WindowAxis

_ROW_AXIS = -3


class RowWindow(NamedTuple):
    """One image that a kernel writes, and how the next slides down it."""

    image: View
    down: WindowAxis = WindowAxis(1)
    top: int = 0

    @property
    def row_bytes(self) -> int:
        return require_static(self.image.strides[_ROW_AXIS]) * self.image.element.bytes


@dataclass(frozen=True)
class _Line:
    #: As if all of the image were in the buffer, which has room for `capacity` rows.
    image: View
    down: WindowAxis
    top: int
    capacity: int
    #: The elements before the first row, and what they and the rest of a border hold.
    lead: int
    fill: View | None

    @property
    def height(self) -> int:
        return require_static(self.image.shape[_ROW_AXIS])

    @property
    def pitch(self) -> int:
        return require_static(self.image.strides[_ROW_AXIS])

    def read_by(self, start: Index, stop: Index) -> tuple[Index, Index]:
        first, last = (row * self.down.stride - self.top for row in (start, stop - 1))
        return first, last + self.down.span

    def clear_sides(self, builder: KernelBuilder) -> None:
        if self.fill is None:
            return
        fill, first = builder.pointer(self.fill).load(), builder.pointer(self.image)
        used = require_static(self.image.shape[-2] * self.image.shape[-1])
        copy_run(builder, first + -self.lead, fill, self.lead)
        with builder.loop(0, self.capacity) as row:
            copy_run(builder, first + row * self.pitch + used, fill, self.pitch - used)

    def move_on(
        self, builder: KernelBuilder, held: Sequence[Variable], low: Value, high: Value
    ) -> Value:
        """Makes room for rows from low to high, and returns the first that is not there yet."""
        base, end = (variable.value for variable in held)
        first = builder.pointer(self.image)
        if self.down.span > self.down.stride:
            with builder.loop(low, end) as row:
                into, source = (first + (row - origin) * self.pitch for origin in (low, base))
                copy_run(builder, into, source, self.pitch)
        fresh = maximum(end, low)
        if self.fill is not None:
            with (
                builder.loop(fresh, high) as row,
                builder.when((builder.index(row) < 0) | (builder.index(row) >= self.height)),
            ):
                fill = builder.pointer(self.fill).load()
                copy_run(builder, first + (row - low) * self.pitch, fill, self.pitch)
        held[0].value, held[1].value = low, maximum(high, fresh)
        return fresh


@dataclass(frozen=True)
class Banded(Kernel):
    stages: tuple[Kernel, ...]
    lines: tuple[_Line, ...]
    #: The last kernel's rows in a turn.
    band: int

    @classmethod
    def of(cls, stages: Sequence[Kernel], links: Sequence[RowWindow], band: int) -> "Banded":
        lines = list(map(_line, links, capacities(links, band)))
        homes = {link.image.buffer: line.image for link, line in zip(links, lines, strict=True)}

        def moved(view: View) -> View:
            home = homes.get(view.buffer)
            return view if home is None else replace(view, buffer=home.buffer, offset=home.offset)

        return cls(map_views(tuple(stages), moved), tuple(lines), band)

    @property
    def rows(self) -> Dim:
        return self.stages[-1].rows

    @property
    def grain(self) -> int:
        return self.band

    def emit(self, builder: KernelBuilder) -> None:
        # Each line holds the rows from its first variable up to its second: none at first.
        before = builder.index(-(2**30))
        held = [[builder.variable(before) for _ in range(2)] for _ in self.lines]
        for line in self.lines:
            line.clear_sides(builder)
        with builder.loop(builder.start, builder.stop, self.band) as first:
            spans = [
                (builder.index(first), minimum(builder.index(first) + self.band, builder.stop))
            ]
            shifts: dict[View, Index] = {}
            for line, rows in zip(self.lines[::-1], held[::-1], strict=True):
                low, high = map(builder.index, line.read_by(*spans[0]))
                start = minimum(maximum(line.move_on(builder, rows, low, high), 0), line.height)
                spans.insert(0, (start, maximum(minimum(high, line.height), start)))
                shifts[line.image] = low * -line.pitch
            for stage, (start, stop) in zip(self.stages, spans, strict=True):
                with builder.when(start < stop), builder.part(start, stop, shifts):
                    stage.emit(builder)


def capacities(links: Sequence[RowWindow], band: int) -> list[int]:
    """The rows that each line buffer must hold."""
    rows = [band]
    for link in reversed(links):
        rows.insert(0, link.down.reach(rows[0]))
    return rows[:-1]


def _line(link: RowWindow, capacity: int) -> _Line:
    image, border = link.image, link.image.border
    pitch = require_static(image.strides[_ROW_AXIS])
    lead = require_static(image.offset) - border.top * pitch
    buffer = Tensor("", image.dtype, (lead + capacity * pitch,))
    fill = None if border.is_empty else image.stored_constant(border.fill)
    return _Line(replace(image, buffer=buffer, offset=lead), *link[1:], capacity, lead, fill)
