"""Packs an arena as tightly as can be found, with outputs overlapping what they are made from."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from roundel.compiler.memory import aligned, alive_together, plan_by_reuse
from roundel.compiler.program import Temporary
from roundel.ir.dims import example

#: The buffers that may be placed, over all the orders that are tried.
_PLACINGS = 20_000


class Overlap(NamedTuple):
    """Where an output may start, in bytes from an input that it may overwrite."""

    #: Anywhere up to here, if its rows are computed first to last.
    ahead: int | None = None
    #: Anywhere from here on, if they are computed last to first.
    behind: int | None = None
    #: At the same address.
    in_place: bool = False


def pack(
    buffers: Sequence[Temporary],
    overlaps: Mapping[tuple[int, int], Overlap],
    alignment: int,
    enough: int,
) -> tuple[list[int], int]:
    """The offsets and the arena's size. The search ends once that is no more than `enough`.

    The keys of `overlaps` are the numbers of an input and of an output.
    """
    sizes = [example(buffer.size) for buffer in buffers]
    rivals = alive_together(buffers)
    if rivals is None:
        return plan_by_reuse(buffers, [aligned(size, alignment) for size in sizes])
    packer = _Packer(sizes, rivals, overlaps, alignment)
    order = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    best = packer.placed(order)
    random = Random(0)
    for _ in range(_PLACINGS // max(len(sizes), 16)):
        offsets, end = best
        if end <= enough:
            break
        # A buffer at the top, or one that pushed it there, chooses earlier or later.
        highest = [n for n in order if offsets[n] + sizes[n] == end]
        culprit = random.choice(highest)
        while rivals[culprit] and random.random() < 0.6:
            culprit = random.choice(rivals[culprit])
        changed = [number for number in order if number != culprit]
        changed.insert(random.randrange(len(order)), culprit)
        if (attempt := packer.placed(changed))[1] <= end:
            order, best = changed, attempt
    return best[0], aligned(best[1], alignment)


class _Packer(NamedTuple):
    sizes: Sequence[int]
    rivals: Sequence[Sequence[int]]
    overlaps: Mapping[tuple[int, int], Overlap]
    alignment: int

    def placed(self, order: Sequence[int]) -> tuple[list[int], int]:
        """Each buffer in turn goes as low as it can."""
        offsets: dict[int, int] = {}
        for number in order:
            barred = [
                (offsets[rival] + low, offsets[rival] + high)
                for rival in self.rivals[number]
                if rival in offsets
                for low, high in self._barred(number, rival)
            ]
            offset = 0
            for low, high in sorted(barred):
                if offset <= low:
                    break
                offset = max(offset, aligned(high, self.alignment))
            offsets[number] = offset
        end = max((offset + self.sizes[n] for n, offset in offsets.items()), default=0)
        return [offsets[number] for number in range(len(order))], end

    def _barred(self, number: int, rival: int) -> Iterator[tuple[int, int]]:
        """The open intervals, from the rival's start, in which the buffer cannot start."""
        if (number, rival) in self.overlaps:
            yield from ((-high, -low) for low, high in self._barred(rival, number))
            return
        low, high = -self.sizes[number], self.sizes[rival]
        ahead, behind, in_place = self.overlaps.get((rival, number), Overlap())
        low = low if ahead is None else max(low, ahead)
        high = high if behind is None else min(high, behind)
        if self.sizes[number] and self.sizes[rival]:
            yield from [(low, 0), (0, high)] if in_place else [(low, high)]
