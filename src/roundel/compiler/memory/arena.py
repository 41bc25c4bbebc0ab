"""The place of every input, output and temporary, and what is in use at each step."""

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
    """What a step has in the arena. Bytes that two buffers share count once in `size`."""

    size: int
    #: The name and size of each buffer, the largest first. Scratch has no name.
    buffers: tuple[tuple[str, int], ...]


def is_in_arena(tensor: Tensor) -> bool:
    return not tensor.is_constant and not tensor.is_variable


def arena_live_ranges(graph: LoweredGraph, lifetimes: Liveness) -> dict[Tensor, tuple[int, int]]:
    """The lifetimes, with inputs there from the start and outputs kept beyond the end."""
    spans = {tensor: span for tensor, span in lifetimes.of.items() if is_in_arena(tensor)}
    for tensor in graph.inputs:
        spans[tensor] = 0, spans.get(tensor, (0, 0))[1]
    for tensor in graph.outputs:
        spans[tensor] = spans.get(tensor, (0, 0))[0], lifetimes.time + 1
    return spans


class Arena:
    """`overlaps` says, for an input and an output of one step, how they may share bytes."""

    def __init__(
        self,
        graph: LoweredGraph,
        overlaps: Mapping[tuple[Tensor, Tensor], Overlap],
        alignment: int,
        least: int,
    ) -> None:
        lifetimes = Liveness(graph.steps)
        spans = arena_live_ranges(graph, lifetimes)
        self._starts = lifetimes.starts
        self._buffers = {
            tensor: Temporary(graph.placement.size_in_bytes(tensor), *span)
            for tensor, span in spans.items()
        }
        allowed = dict(overlaps)
        for output, inputs in lifetimes.overwritable.items():
            for pair in ((source, output) for source in inputs):
                allowed[pair] = allowed.get(pair, Overlap())._replace(in_place=True)
        numbers = {tensor: number for number, tensor in enumerate(spans)}
        numbered = {
            (numbers[source], numbers[output]): overlap
            for (source, output), overlap in allowed.items()
            if source in spans and output in spans and spans[source][1] == spans[output][0]
        }
        offsets, self.size = pack(list(self._buffers.values()), numbered, alignment, least)
        self.offsets = dict(zip(spans, offsets, strict=True))

    def extent(self, tensor: Tensor) -> tuple[int, int]:
        return self.offsets[tensor], self.offsets[tensor] + size_hint(self._buffers[tensor].size)

    def usage(self) -> list[Usage]:
        present: list[list[Tensor]] = [[] for _ in self._starts]
        for tensor, (_, first, last) in self._buffers.items():
            steps = max(bisect_right(self._starts, first) - 1, 0), bisect_right(self._starts, last)
            for step in range(*steps):
                present[step].append(tensor)
        return list(map(self._usage_of, present))

    def _usage_of(self, tensors: list[Tensor]) -> Usage:
        covered = reached = 0
        for start, end in sorted(map(self.extent, tensors)):
            covered += max(end - max(start, reached), 0)
            reached = max(reached, end)
        sizes = [(tensor.name, size_hint(self._buffers[tensor].size)) for tensor in tensors]
        return Usage(covered, tuple(sorted(sizes, key=lambda named: -named[1])))
