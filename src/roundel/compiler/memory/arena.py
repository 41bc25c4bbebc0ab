"""Plans the static arena of an exported model: an offset for each input, output and temporary.

It takes live ranges from `liveness` and offsets from `search`, and reports each step's memory use.
"""

from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from roundel.compiler.lower import LoweredGraph
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.memory.search import Overlap, pack
from roundel.compiler.program import Temporary
from roundel.ir import Tensor
from roundel.ir.dims import size_hint


class Usage(NamedTuple):
    """The arena memory that is live during a step. Overlapping bytes count once in `size`."""

    size: int
    #: The name and size of each buffer, the largest first. Scratch has no name.
    buffers: tuple[tuple[str, int], ...]


def is_in_arena(tensor: Tensor) -> bool:
    return not tensor.is_constant and not tensor.is_variable


def arena_live_ranges(graph: LoweredGraph, liveness: Liveness) -> dict[Tensor, tuple[int, int]]:
    """Returns the live ranges, with inputs live from the start and outputs beyond the end."""
    ranges = {
        tensor: live_range for tensor, live_range in liveness.ranges.items() if is_in_arena(tensor)
    }
    for tensor in graph.inputs:
        ranges[tensor] = 0, ranges.get(tensor, (0, 0))[1]
    for tensor in graph.outputs:
        ranges[tensor] = ranges.get(tensor, (0, 0))[0], liveness.time + 1
    return ranges


class Arena:
    """The planned arena, with its `size` and the `offsets` of its buffers.

    `overlaps` says how an input and an output of one step may share bytes. The search stops once
    the arena fits in `lower_bound` bytes.
    """

    def __init__(
        self,
        graph: LoweredGraph,
        overlaps: Mapping[tuple[Tensor, Tensor], Overlap],
        alignment: int,
        lower_bound: int,
    ) -> None:
        liveness = Liveness(graph.steps, graph.inputs)
        ranges = arena_live_ranges(graph, liveness)
        self._starts = liveness.starts
        self._buffers = {
            tensor: Temporary(graph.placement.size_in_bytes(tensor), *live_range)
            for tensor, live_range in ranges.items()
        }
        allowed = dict(overlaps)
        for output, inputs in liveness.overwritable.items():
            for pair in ((source, output) for source in inputs):
                allowed[pair] = allowed.get(pair, Overlap())._replace(in_place=True)
        numbers = {tensor: number for number, tensor in enumerate(ranges)}
        numbered = {
            (numbers[source], numbers[output]): overlap
            for (source, output), overlap in allowed.items()
            if source in ranges and output in ranges and ranges[source][1] == ranges[output][0]
        }
        offsets, self.size = pack(list(self._buffers.values()), numbered, alignment, lower_bound)
        self.offsets = dict(zip(ranges, offsets, strict=True))

    def extent(self, tensor: Tensor) -> tuple[int, int]:
        """Returns the offsets of the buffer's first byte and of its end."""
        return self.offsets[tensor], self.offsets[tensor] + size_hint(self._buffers[tensor].size)

    def usage(self) -> list[Usage]:
        """Returns the memory in use during each step."""
        live: list[list[Tensor]] = [[] for _ in self._starts]
        for tensor, (_, first, last) in self._buffers.items():
            steps = max(bisect_right(self._starts, first) - 1, 0), bisect_right(self._starts, last)
            for step in range(*steps):
                live[step].append(tensor)
        return list(map(self._usage_of, live))

    def _usage_of(self, tensors: list[Tensor]) -> Usage:
        covered = reached = 0
        for start, end in sorted(map(self.extent, tensors)):
            covered += max(end - max(start, reached), 0)
            reached = max(reached, end)
        sizes = [(tensor.name, size_hint(self._buffers[tensor].size)) for tensor in tensors]
        return Usage(covered, tuple(sorted(sizes, key=lambda entry: -entry[1])))
