"""Searches for a smaller arena, by bounded backtracking over the offsets of buffers.

It starts from a largest-first plan and tries smaller sizes. Unlike `greedy`, it lets an output
partly overlap the input that it is computed from.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from roundel.compiler.memory.greedy import (
    aligned,
    by_decreasing_size,
    interference_graph,
    plan_by_reuse,
)
from roundel.compiler.program import Temporary
from roundel.ir.dims import size_hint

#: The dead ends that a search may meet before it gives up.
_MAX_DEAD_ENDS = 3000
#: How many arena sizes are tried.
_MAX_SEARCHES = 6


class Overlap(NamedTuple):
    """The offsets from an input's start at which an output may safely overlap it."""

    #: Any offset up to this, if its rows are computed first to last.
    forward_max: int | None = None
    #: Any offset from this on, if they are computed last to first.
    backward_min: int | None = None
    #: Whether the offset may be 0.
    in_place: bool = False


def pack(
    buffers: Sequence[Temporary],
    overlaps: Mapping[tuple[int, int], Overlap],
    alignment: int,
    lower_bound: int,
) -> tuple[list[int], int]:
    """Returns each buffer's offset and the arena's size, trying no size under `lower_bound`.

    The keys of `overlaps` are the numbers of an input and of an output.
    """
    sizes = [size_hint(buffer.size) for buffer in buffers]
    interference = interference_graph(buffers)
    if interference is None:
        return plan_by_reuse(buffers, [aligned(size, alignment) for size in sizes])
    packer = _Packer(buffers, sizes, interference, overlaps, alignment)
    best, limit = packer.largest_first(), lower_bound
    for _ in range(_MAX_SEARCHES):
        if packer.arena_size(best) <= limit:
            break
        if found := packer.within(limit):
            best = found
        else:
            lower_bound = limit + alignment
        limit = aligned(lower_bound + (packer.arena_size(best) - lower_bound) // 4, alignment)
    return [best[number] for number in range(len(sizes))], packer.arena_size(best)


class _Packer(NamedTuple):
    buffers: Sequence[Temporary]
    sizes: Sequence[int]
    interference: Sequence[Sequence[int]]
    overlaps: Mapping[tuple[int, int], Overlap]
    alignment: int

    def arena_size(self, offsets: Mapping[int, int]) -> int:
        ends = (offset + self.sizes[number] for number, offset in offsets.items())
        return aligned(max(ends, default=0), self.alignment)

    def largest_first(self) -> dict[int, int]:
        offsets: dict[int, int] = {}
        for number in by_decreasing_size(self.sizes):
            offsets[number] = next(
                self._candidate_offsets(number, offsets, sum(self.sizes) * self.alignment)
            )
        return offsets

    def within(self, limit: int) -> dict[int, int] | None:
        """Returns offsets that fit the limit, or None if the search gives up.

        Buffers are placed in order of first use, each at an end of a gap, with backtracking.
        """
        buffers = self.buffers
        order = sorted(range(len(buffers)), key=lambda n: (buffers[n].first, -self.sizes[n]))
        offsets: dict[int, int] = {}
        choices: list[Iterator[int]] = []
        dead_ends: set[tuple[int, ...]] = set()

        def state(number: int) -> tuple[int, ...]:
            """Returns all that the rest depends on: the buffer, and the offsets of live ones."""
            return number, *(
                offsets[other] for other in self.interference[number] if other in offsets
            )

        while len(offsets) < len(order):
            number = order[len(offsets)]
            if len(choices) == len(offsets):
                is_hopeless = state(number) in dead_ends
                choices.append(
                    iter(()) if is_hopeless else self._candidate_offsets(number, offsets, limit)
                )
            if (offset := next(choices[-1], None)) is not None:
                offsets[number] = offset
                continue
            dead_ends.add(state(number))
            if not offsets or len(dead_ends) > _MAX_DEAD_ENDS:
                return None
            choices.pop()
            offsets.popitem()
        return offsets

    def _candidate_offsets(
        self, number: int, offsets: Mapping[int, int], limit: int
    ) -> Iterator[int]:
        """Yields the lowest and the highest offset for the buffer in each free gap."""
        forbidden = sorted(
            (offsets[other] + low, offsets[other] + high)
            for other in self.interference[number]
            if other in offsets
            for low, high in self._forbidden(number, other)
        )
        last, lowest = limit - self.sizes[number], 0
        for low, high in [*forbidden, (last, last)]:
            highest = min(low, last) // self.alignment * self.alignment
            if lowest <= highest:
                yield from dict.fromkeys((lowest, highest))
            lowest = max(lowest, aligned(high, self.alignment))

    def _forbidden(self, number: int, other: int) -> Iterator[tuple[int, int]]:
        """Yields the open intervals in which a buffer cannot start, relative to another's start."""
        if (number, other) in self.overlaps:
            yield from ((-high, -low) for low, high in self._forbidden(other, number))
            return
        low, high = -self.sizes[number], self.sizes[other]
        forward_max, backward_min, in_place = self.overlaps.get((other, number), Overlap())
        low = low if forward_max is None else max(low, forward_max)
        high = high if backward_min is None else min(high, backward_min)
        if self.sizes[number] and self.sizes[other]:
            yield from [(low, 0), (0, high)] if in_place else [(low, high)]
