"""Packs temporaries into one arena, letting those that are never alive together share it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import count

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
    """The offset of each temporary and the arena's size. `shared` if threads share the work."""
    sizes = [aligned(evaluate(temporary.size, values)) for temporary in temporaries]
    rivals = interference_graph(temporaries)
    if rivals is None:
        return plan_by_reuse(temporaries, sizes)
    return (_plan_centred if shared else _plan_lowest)(sizes, rivals)


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda n: -sizes[n])


def _plan_lowest(sizes: Sequence[int], rivals: Sequence[list[int]]) -> tuple[list[int], int]:
    """Each goes into the lowest gap that its rivals leave."""
    offsets: dict[int, int] = {}
    for number in _largest_first(sizes):
        offset = 0
        for start, size in sorted((offsets[n], sizes[n]) for n in rivals[number] if n in offsets):
            if offset + sizes[number] <= start:
                break
            offset = max(offset, start + size)
        offsets[number] = offset
    end = max((offset + sizes[number] for number, offset in offsets.items()), default=0)
    return [offsets[number] for number in range(len(sizes))], end


def _plan_centred(sizes: Sequence[int], rivals: Sequence[list[int]]) -> tuple[list[int], int]:
    """Those that take turns in a slot have the same middle.

    Threads divide a tensor by rows, so each side of the middle stays in the same cores' caches,
    whatever the sizes are.
    """
    edges, offsets = [0], [0] * len(sizes)
    slots: dict[int, int] = {}
    for number in _largest_first(sizes):
        taken = {slots[rival] for rival in rivals[number] if rival in slots}
        slot = slots[number] = next(n for n in count() if n not in taken)
        if slot + 1 == len(edges):
            edges.append(edges[-1] + sizes[number])
        spare = edges[slot + 1] - edges[slot] - sizes[number]
        offsets[number] = edges[slot] + spare // (2 * ALIGNMENT) * ALIGNMENT
    return offsets, edges[-1]


def interference_graph(temporaries: Sequence[Temporary]) -> list[list[int]] | None:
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
