"""Works out how a chain of steps advances band by band, and sizes its line buffers.

In each iteration the last step computes a band of rows, and the steps before it compute the rows
that this needs. A tensor that nothing reads after the chain lives in a line buffer, which holds
only the rows still in use. A chain's output may also overwrite the part of an input that has been
read, which is the one use of a chain of a single step.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from roundel.compiler.memory.greedy import aligned
from roundel.compiler.memory.search import Overlap
from roundel.compiler.program import StepInfo
from roundel.compiler.schedule.row_analysis import RowAnalysis, RowStep
from roundel.ir import Array, Tensor
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.banded import line_buffer_rows
from roundel.kernels.kernel import Kernel
from roundel.kernels.row_footprint import RowFootprint, RowWindow

#: An offset beyond the end of any tensor.
_NEVER = 1 << 40


class LineBuffer(NamedTuple):
    """For each iteration, the range of a tensor's bytes that its line buffer holds."""

    lows: Array
    highs: Array

    @property
    def size(self) -> int:
        return int((self.highs - self.lows).max())

    @property
    def slide_distances(self) -> Array:
        """How far the contents move towards the start as each iteration begins."""
        return np.diff(self.lows, prepend=0)

    @property
    def slide_sizes(self) -> Array:
        """How many bytes move as each iteration begins."""
        retained = np.maximum(np.append(0, self.highs[:-1]) - self.lows, 0)
        return np.where(self.slide_distances > 0, retained, 0)


class InputReuse(NamedTuple):
    """An output that may overwrite an input of its chain."""

    saved_bytes: int
    input: Tensor
    output: Tensor
    overlap: Overlap


class Chain:
    """Consecutive steps that are fused by rows. The last computes `band` rows at a time."""

    def __init__(
        self, steps: Sequence[RowStep], dead_after: set[Tensor], band: int, alignment: int
    ) -> None:
        self.steps, self.band, self.alignment = steps, band, alignment
        self._dead_after = dead_after
        self._consumers: dict[Tensor, list[tuple[int, RowFootprint]]] = {}
        for number, step in enumerate(steps):
            for footprint in step.inputs:
                self._consumers.setdefault(footprint.tensor, []).append((number, footprint))

    @classmethod
    def of(cls, analysis: RowAnalysis, numbers: range, band: int, alignment: int) -> "Chain | None":
        """Returns the chain of the steps with these numbers, if all of them can run by rows."""
        steps = [step for step in map(analysis.row_step, numbers) if step is not None]
        if len(steps) < len(numbers):
            return None
        dead_after = {t for s in steps for t in s.operands if analysis.last_use[t] < numbers.stop}
        return cls(steps, dead_after, band, alignment)

    def with_band(self, band: int) -> "Chain":
        return Chain(self.steps, self._dead_after, band, self.alignment)

    @property
    def info(self) -> StepInfo:
        return StepInfo.joined([step.step.info for step in self.steps])

    @cached_property
    def windows(self) -> list[RowWindow] | None:
        """How each step reads the one before it, if all do so through a sliding window.

        Only such a chain can start at any row, since the rows that it needs follow a formula.
        """
        found = [consumer.window_over(producer) for producer, consumer in pairwise(self.steps)]
        windows = [window for window in found if window is not None]
        return windows if len(windows) == len(found) else None

    @property
    def window_buffer_bytes(self) -> int:
        """The total size of the line buffers when the chain may start at any row."""
        assert self.windows is not None
        sizes = zip(line_buffer_rows(self.windows, self.band), self.windows, strict=True)
        return sum(
            rows * size_hint(window.pitch) * window.image.element.bytes for rows, window in sizes
        )

    @cached_property
    def line_buffers(self) -> dict[Tensor, LineBuffer]:
        """The exact line buffers when the chain runs from its first row to its last."""
        return {
            step.output.tensor: self._line_buffer(number)
            for number, step in enumerate(self.steps)
            if self._is_intermediate(step)
        }

    @cached_property
    def stops(self) -> Array:
        """By step and iteration, how many rows are complete after the iteration."""
        rows = np.array([[step.rows] for step in self.steps])
        last_rows = self.steps[-1].rows
        iterations = np.arange(1, ceil_div(last_rows, self.band) + 1)
        # Steps whose outputs leave the chain advance evenly, and the others only on demand.
        even = np.minimum(iterations * self.band, last_rows) * rows // last_rows
        on_demand = [[self._is_intermediate(step)] for step in self.steps]
        stops = self._with_dependences(np.where(on_demand, 0, even))
        # A prologue lets producers get ahead at their usual pace, so that no iteration is longer.
        paces = np.array([[ceil_div(self.band * step.rows, last_rows)] for step in self.steps])
        first_stops = stops[:, :1]
        prologue = np.arange(-((first_stops - 1) // paces).max(), 0)
        prologue_stops = np.maximum(first_stops + prologue * paces, 0)
        return self._with_dependences(np.hstack([prologue_stops, stops]))

    @cached_property
    def starts(self) -> Array:
        """By step and iteration, how many rows are complete before the iteration."""
        return np.pad(self.stops[:, :-1], [(0, 0), (1, 0)])

    @property
    def backward_bands(self) -> tuple[Array, Array]:
        """The starts and stops of a single step's bands, from its last rows to its first."""
        return self.steps[0].rows - self.stops[0], self.steps[0].rows - self.starts[0]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Each step's kernel, with only the scratch that its largest band needs."""
        largest = (self.stops - self.starts).max(axis=1).tolist()
        return [s.kernel.with_max_rows(rows) for s, rows in zip(self.steps, largest, strict=True)]

    @cached_property
    def scratch_bytes(self) -> int:
        """The size of the one scratch buffer that the kernels share."""
        return max(
            sum(aligned(tensor.size_in_bytes, self.alignment) for tensor in step.scratch(kernel))
            for step, kernel in zip(self.steps, self.kernels, strict=True)
        )

    @cached_property
    def input_reuse(self) -> InputReuse | None:
        """The input and output that save the most memory by overlapping, if any save some."""
        produced = {step.output.tensor for step in self.steps}
        sources = [t for t in self._consumers if t in self._dead_after and t not in produced]
        choices = [
            self._reuse(source, number)
            for source in sources
            for number, step in enumerate(self.steps)
            if not self._is_intermediate(step)
        ]
        best = max(choices, key=lambda choice: choice.saved_bytes, default=None)
        return best if best and best.saved_bytes > 0 else None

    def _is_intermediate(self, step: RowStep) -> bool:
        return step.output.tensor in self._dead_after and step.output.tensor in self._consumers

    def _with_dependences(self, stops: Array) -> Array:
        """Raises each producer's stops to the rows that its consumers need."""
        for number, step in reversed(list(enumerate(self.steps))):
            for consumer, footprint in self._consumers.get(step.output.tensor, ()):
                needed_bytes = np.append(0, footprint.ends)[stops[consumer]]
                needed_rows = np.searchsorted(step.output.firsts, needed_bytes)
                stops[number] = np.maximum(stops[number], needed_rows)
        return stops

    def _first_live_byte(self, tensor: Tensor, step: int) -> Array:
        """Returns, for each iteration, the first byte that is yet to be read as `step` begins."""
        firsts = []
        for consumer, footprint in self._consumers[tensor]:
            next_rows = self.stops[consumer] if consumer < step else self.starts[consumer]
            firsts.append(np.append(footprint.firsts, _NEVER)[next_rows])
        return np.asarray(np.minimum.reduce(firsts))

    def _line_buffer(self, number: int) -> LineBuffer:
        step = self.steps[number]
        lows = np.minimum(
            self._first_live_byte(step.output.tensor, 0), step.bytes_written(self.starts[number])
        )
        highs = step.bytes_written(self.stops[number])
        return LineBuffer(lows // self.alignment * self.alignment, highs)

    def _reuse(self, source: Tensor, number: int) -> InputReuse:
        """Returns how a step's output may overlap an input without reaching a live byte of it."""
        step = self.steps[number]
        overrun = step.bytes_written(self.stops[number]) - self._first_live_byte(source, number)
        distance = aligned(max(int(overrun.max()), 0), self.alignment)
        output = step.output.tensor
        saved = min(source.size_in_bytes, output.size_in_bytes - distance)
        overlap = Overlap(-distance, self._backward_distance(source))
        return InputReuse(saved, source, output, overlap)

    def _backward_distance(self, source: Tensor) -> int | None:
        """Returns how far after the input a single step's output must start to run backwards."""
        if len(self.steps) > 1:
            return None
        starts, stops = self.backward_bands
        live_ends = np.maximum.reduce([f.ends[stops - 1] for _, f in self._consumers[source]])
        return max(int((live_ends - self.steps[0].bytes_written(starts)).max()), 0)
