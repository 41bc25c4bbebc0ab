"""Packs an arena as tightly as can be found, with outputs overlapping what they are made from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from roundel.compiler.memory.greedy import aligned, interference_graph, plan_by_reuse
from roundel.compiler.program import Temporary
from roundel.ir.dims import size_hint

#: The dead ends that a search may meet before it gives up, and the sizes that are tried.
_DEAD_ENDS = 3000
_SEARCHES = 6


class Overlap(NamedTuple):
    """Where an output may start, in bytes from an input that it may overwrite."""

    #: Anywhere up to here, if its rows are computed first to last.
    forward_max: int | None = None
    #: Anywhere from here on, if they are computed last to first.
    backward_min: int | None = None
    #: At the same address.
    in_place: bool = False


def pack(
    buffers: Sequence[Temporary],
    overlaps: Mapping[tuple[int, int], Overlap],
    alignment: int,
    least: int,
) -> tuple[list[int], int]:
    """The offsets and the arena's size. No size under `least` is looked for.

    The keys of `overlaps` are the numbers of an input and of an output.
    """
    sizes = [size_hint(buffer.size) for buffer in buffers]
    rivals = interference_graph(buffers)
    if rivals is None:
        return plan_by_reuse(buffers, [aligned(size, alignment) for size in sizes])
    packer = _Packer(buffers, sizes, rivals, overlaps, alignment)
    best, limit = packer.largest_first(), least
    for _ in range(_SEARCHES):
        if packer.end(best) <= limit:
            break
        if found := packer.within(limit):
            best = found
        else:
            least = limit + alignment
        limit = aligned(least + (packer.end(best) - least) // 4, alignment)
    return [best[number] for number in range(len(sizes))], packer.end(best)


class _Packer(NamedTuple):
    buffers: Sequence[Temporary]
    sizes: Sequence[int]
    rivals: Sequence[Sequence[int]]
    overlaps: Mapping[tuple[int, int], Overlap]
    alignment: int

    def end(self, offsets: Mapping[int, int]) -> int:
        ends = (offset + self.sizes[number] for number, offset in offsets.items())
        return aligned(max(ends, default=0), self.alignment)

    def largest_first(self) -> dict[int, int]:
        offsets: dict[int, int] = {}
        for number in sorted(range(len(self.sizes)), key=lambda n: -self.sizes[n]):
            offsets[number] = next(self._places(number, offsets, sum(self.sizes) * self.alignment))
        return offsets

    def within(self, limit: int) -> dict[int, int] | None:
        """Places buffers in the order of time, each at an end of a gap, and backs up if stuck."""
        buffers = self.buffers
        order = sorted(range(len(buffers)), key=lambda n: (buffers[n].first, -self.sizes[n]))
        offsets: dict[int, int] = {}
        choices: list[Iterator[int]] = []
        dead_ends: set[tuple[int, ...]] = set()

        def state(number: int) -> tuple[int, ...]:
            """All that the rest depends on: the buffer, and where those still alive are."""
            return number, *(offsets[rival] for rival in self.rivals[number] if rival in offsets)

        while len(offsets) < len(order):
            number = order[len(offsets)]
            if len(choices) == len(offsets):
                is_hopeless = state(number) in dead_ends
                choices.append(iter(()) if is_hopeless else self._places(number, offsets, limit))
            if (offset := next(choices[-1], None)) is not None:
                offsets[number] = offset
                continue
            dead_ends.add(state(number))
            if not offsets or len(dead_ends) > _DEAD_ENDS:
                return None
            choices.pop()
            offsets.popitem()
        return offsets

    def _places(self, number: int, offsets: Mapping[int, int], limit: int) -> Iterator[int]:
        """The lowest and highest start in each gap."""
        barred = sorted(
            (offsets[rival] + low, offsets[rival] + high)
            for rival in self.rivals[number]
            if rival in offsets
            for low, high in self._barred(number, rival)
        )
        last, lowest = limit - self.sizes[number], 0
        for low, high in [*barred, (last, last)]:
            highest = min(low, last) // self.alignment * self.alignment
            if lowest <= highest:
                yield from dict.fromkeys((lowest, highest))
            lowest = max(lowest, aligned(high, self.alignment))

    def _barred(self, number: int, rival: int) -> Iterator[tuple[int, int]]:
        """The open intervals, from the rival's start, in which the buffer cannot start."""
        if (number, rival) in self.overlaps:
            yield from ((-high, -low) for low, high in self._barred(rival, number))
            return
        low, high = -self.sizes[number], self.sizes[rival]
        forward_max, backward_min, in_place = self.overlaps.get((rival, number), Overlap())
        low = low if forward_max is None else max(low, forward_max)
        high = high if backward_min is None else min(high, backward_min)
        if self.sizes[number] and self.sizes[rival]:
            yield from [(low, 0), (0, high)] if in_place else [(low, high)]
