"""Packs temporaries into one arena, letting those that are never alive together share it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from roundel.compiler.program import ALIGNMENT, Temporary
from roundel.ir import Symbol
from roundel.ir.dims import evaluate

#: In a graph with more alive at once than this, on average, the best plan takes too long to find.
_PAIRS_EACH = 64


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def plan_arena(
    temporaries: Sequence[Temporary], values: Mapping[Symbol, int], *, shared: bool = False
) -> tuple[list[int], int]:
    """The offset of each temporary and the arena's size. The largest get the first choice.

    If threads have `shared` the work, a place is used again only for an equal size: each thread
    then writes the part that is in its own cache.
    """
    sizes = [aligned(evaluate(temporary.size, values)) for temporary in temporaries]
    rivals = None if shared else alive_together(temporaries)
    if rivals is None:
        return plan_by_reuse(temporaries, sizes)
    offsets: dict[int, int] = {}
    for number in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        offset = 0
        for start, size in sorted((offsets[n], sizes[n]) for n in rivals[number] if n in offsets):
            if offset + sizes[number] <= start:
                break
            offset = max(offset, start + size)
        offsets[number] = offset
    end = max((offset + sizes[number] for number, offset in offsets.items()), default=0)
    return [offsets[number] for number in range(len(sizes))], end


def alive_together(temporaries: Sequence[Temporary]) -> list[list[int]] | None:
    """For each temporary, the others that it may not overlap. None if there are too many."""
    pairs = 0
    rivals: list[list[int]] = [[] for _ in temporaries]
    alive: list[int] = []
    for number in sorted(range(len(temporaries)), key=lambda n: temporaries[n].first):
        alive = [n for n in alive if temporaries[n].last >= temporaries[number].first]
        pairs += len(alive)
        if pairs > _PAIRS_EACH * len(temporaries):
            return None
        for other in alive:
            rivals[other].append(number)
            rivals[number].append(other)
        alive.append(number)
    return rivals


def plan_by_reuse(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each takes the place of one of its own size that is done with, or else goes at the end."""
    places: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets, end = [0] * len(sizes), 0
    for number in sorted(range(len(sizes)), key=lambda n: temporaries[n].first):
        taken = places[sizes[number]]
        if taken and taken[0][0] < temporaries[number].first:
            offsets[number] = heappop(taken)[1]
        else:
            offsets[number], end = end, end + sizes[number]
        heappush(taken, (temporaries[number].last, offsets[number]))
    return offsets, end
