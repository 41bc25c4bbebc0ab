"""Finds the steps that can run a few rows at a time, and the input that each row depends on.

This is the dependence analysis behind row-wise fusion. It reads the kernels' row footprints.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from roundel.compiler.lower import LoweredGraph, LoweredStep
from roundel.compiler.memory.arena import arena_live_ranges, is_in_arena
from roundel.compiler.memory.liveness import Liveness
from roundel.ir import Array, Tensor
from roundel.ir.dims import product, size_hint
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.layout import FillBorder
from roundel.kernels.row_footprint import RowFootprint, RowWindow


class RowStep(NamedTuple):
    """A step that is one kernel, which can compute any range of its rows."""

    step: LoweredStep
    kernel: Kernel
    output: RowFootprint
    #: The bounds only grow: `firsts` also covers all later rows, and `ends` all earlier ones.
    inputs: Sequence[RowFootprint]
    #: The buffers in the arena that the kernel touches, apart from its scratch.
    operands: Collection[Tensor]
    #: Whether all operands are without borders, and the rows cover the output with no gap.
    is_dense: bool

    @property
    def rows(self) -> int:
        return len(self.output.ends)

    def bytes_written(self, rows: Array) -> Array:
        """Returns how many bytes of the output are complete after so many rows."""
        return np.append(0, self.output.ends)[rows]

    def scratch(self, kernel: Kernel) -> list[Tensor]:
        """Returns the scratch buffers of the step's kernel, or of a variant for fewer rows."""
        buffers = dict.fromkeys(view.buffer for view in views_in(kernel))
        return [
            buffer
            for buffer in buffers
            if isinstance(buffer, Tensor) and is_in_arena(buffer) and buffer not in self.operands
        ]

    def window_over(self, producer: "RowStep") -> RowWindow | None:
        """Returns the window through which alone this step reads the producer's image, if any."""
        writer, reader = _single_image_kernel(producer), _single_image_kernel(self)
        if writer is None or reader is None or reader.window.image != writer.epilogue.output:
            return None
        reads = sum(view.buffer is producer.output.tensor for view in views_in(reader))
        return reader.window.row_window if reads == 1 else None


def _single_image_kernel(step: RowStep) -> Windowed | None:
    """Returns the step's kernel if its rows are those of an image whose batch is typically 1."""
    kernel = step.kernel
    if not isinstance(kernel, Windowed):
        return None
    images = product(kernel.window.image.shape[:-3])
    is_single = size_hint(images) == 1 and kernel.rows == images * kernel.window.outputs[0]
    return kernel if is_single else None


class RowAnalysis:
    """The liveness and the row dependences of a graph's steps, which it knows by their numbers."""

    def __init__(self, graph: LoweredGraph) -> None:
        self.graph = graph
        self.liveness = liveness = Liveness(graph.steps, graph.inputs)
        self.live_ranges = arena_live_ranges(graph, liveness)
        #: The last step that needs each buffer in the arena, scratch aside. An output's is past
        #: the end.
        self.last_use = {
            tensor: len(graph.steps) if last > liveness.time else self._step_at(last)
            for tensor, (first, last) in self.live_ranges.items()
            if first < last
        }
        #: Returns a step's `RowStep`, or None. Only the steps that are asked for are analysed.
        self.row_step = cache(self._analyse)

    def has_one_consumer(self, number: int) -> bool:
        """Returns whether one other kernel, and nothing else, reads the step's output."""
        step = self.graph.steps[number]
        if step.written is None or step.written in self.graph.outputs:
            return False
        return self.liveness.users[step.written] == len(step.actions) + 1

    def _step_at(self, time: int) -> int:
        return bisect_right(self.liveness.starts, time) - 1

    def _analyse(self, number: int) -> RowStep | None:
        step = self.graph.steps[number]
        kernel, others = next(iter(step.actions), None), step.actions[1:]
        if not isinstance(kernel, Kernel) or not all(isinstance(a, FillBorder) for a in others):
            return None
        footprints = kernel.row_footprints()
        if not footprints:
            return None
        output, *inputs = footprints
        uses = Counter(view.buffer for view in views_in(kernel))
        operands = [t for t in uses if isinstance(t, Tensor) and t in self.last_use]
        # Any row may touch all of an operand that has a view without a footprint.
        uses.subtract(footprint.tensor for footprint in footprints)
        zeros = np.zeros_like(output.firsts)
        inputs += [RowFootprint(t, zeros, zeros + t.size_in_bytes) for t in operands if uses[t]]
        inputs = [_monotonic(footprint) for footprint in inputs if footprint.tensor in operands]
        is_dense = (
            not others
            and output.tensor in operands
            and self.graph.placement.layouts.keys().isdisjoint(operands)
            and _covers_exactly(output)
        )
        return RowStep(step, kernel, output, inputs, operands, is_dense)


def _monotonic(footprint: RowFootprint) -> RowFootprint:
    tensor, firsts, ends = footprint
    lowest_to_come = np.minimum.accumulate(firsts[::-1])[::-1]
    return RowFootprint(tensor, lowest_to_come, np.maximum.accumulate(ends))


def _covers_exactly(footprint: RowFootprint) -> bool:
    """Returns whether each row starts where the one before ended, from end to end of the tensor."""
    tensor, firsts, ends = footprint
    return np.array_equal(np.append(0, ends), np.append(firsts, tensor.size_in_bytes))
