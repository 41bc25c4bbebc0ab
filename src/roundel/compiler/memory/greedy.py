"""Plans a session's arena: gives each temporary an offset, so that memory is reused.

The planner is greedy by size, as TensorFlow Lite's is. Two buffers interfere if their live ranges
overlap, and only those must not share bytes. With threads it uses `_plan_centred`, for very dense
interference `plan_by_reuse`, and for symbolic sizes `assign_regions`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from itertools import accumulate, count
from typing import TypeVar

from roundel.compiler.program import ALIGNMENT, Temporary
from roundel.ir import Dim, Symbol
from roundel.ir.dims import ceil_div, evaluate, size_hint

#: With more interfering pairs for each buffer than this, greedy planning takes too long.
_MAX_PAIRS_PER_BUFFER = 64

_Size = TypeVar("_Size")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


def plan_arena(
    temporaries: Sequence[Temporary], values: Mapping[Symbol, int], *, parallel: bool = False
) -> tuple[list[int], int]:
    """Returns the offset of each temporary and the arena's size, for these values of symbols.

    `parallel` says that several threads will divide the kernels' rows.
    """
    sizes = [aligned(evaluate(temporary.size, values)) for temporary in temporaries]
    interference = interference_graph(temporaries)
    if interference is None:
        return plan_by_reuse(temporaries, sizes)
    if parallel:
        return _plan_centred(sizes, interference)
    return _plan_greedy(sizes, interference)


def by_decreasing_size(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda n: -sizes[n])


def _plan_greedy(sizes: Sequence[int], interference: Sequence[list[int]]) -> tuple[list[int], int]:
    """Places each buffer, largest first, at the lowest offset free of interfering buffers."""
    offsets: dict[int, int] = {}
    for number in by_decreasing_size(sizes):
        offset = 0
        placed = [(offsets[n], sizes[n]) for n in interference[number] if n in offsets]
        for start, size in sorted(placed):
            if offset + sizes[number] <= start:
                break
            offset = max(offset, start + size)
        offsets[number] = offset
    end = max((offset + sizes[number] for number, offset in offsets.items()), default=0)
    return [offsets[number] for number in range(len(sizes))], end


def _plan_centred(sizes: Sequence[int], interference: Sequence[list[int]]) -> tuple[list[int], int]:
    """Colours the interference graph, and centres the buffers of each colour in one region.

    Threads divide a tensor by rows, so each side of the centre stays in the same cores' caches,
    whatever the sizes are.
    """
    edges, offsets = [0], [0] * len(sizes)
    for number, region in _colour(sizes, interference).items():
        if region + 1 == len(edges):
            edges.append(edges[-1] + sizes[number])
        spare = edges[region + 1] - edges[region] - sizes[number]
        offsets[number] = edges[region] + spare // (2 * ALIGNMENT) * ALIGNMENT
    return offsets, edges[-1]


def _colour(sizes: Sequence[int], interference: Sequence[list[int]]) -> dict[int, int]:
    """Gives each buffer, largest first, the lowest region that no interfering buffer is in."""
    regions: dict[int, int] = {}
    for number in by_decreasing_size(sizes):
        taken = {regions[other] for other in interference[number] if other in regions}
        regions[number] = next(n for n in count() if n not in taken)
    return regions


def assign_regions(temporaries: Sequence[Temporary]) -> list[int]:
    """Returns a region for each temporary, such that those in one region are never live together.

    This serves sizes that are symbolic. Their hints decide which buffers share a region, and the
    program makes each region as large as the largest of them turns out to be.
    """
    sizes = [size_hint(temporary.size) for temporary in temporaries]
    interference = interference_graph(temporaries)
    if interference is None:
        return plan_by_reuse(temporaries, [1] * len(sizes))[0]
    regions = _colour(sizes, interference)
    return [regions[number] for number in range(len(sizes))]


def lay_out_regions(
    temporaries: Sequence[Temporary], region_size: Callable[[list[Dim]], _Size], start: _Size
) -> tuple[list[_Size], _Size]:
    """Returns each temporary's offset and the arena's end, with the regions one after another.

    `region_size` takes the distinct sizes of a region's buffers. It may give numbers, or the
    generated code that computes them.
    """
    regions = assign_regions(temporaries)
    sizes: list[dict[Dim, None]] = [{} for _ in set(regions)]
    for region, temporary in zip(regions, temporaries, strict=True):
        sizes[region][temporary.size] = None
    starts = list(accumulate((region_size(list(members)) for members in sizes), initial=start))
    return [starts[region] for region in regions], starts[-1]


def interference_graph(temporaries: Sequence[Temporary]) -> list[list[int]] | None:
    """Returns, for each temporary, those whose live ranges overlap its own.

    Returns None if there are too many such pairs to plan with.
    """
    pairs = 0
    interference: list[list[int]] = [[] for _ in temporaries]
    live: list[int] = []
    for number in sorted(range(len(temporaries)), key=lambda n: temporaries[n].first):
        live = [n for n in live if temporaries[n].last >= temporaries[number].first]
        pairs += len(live)
        if pairs > _MAX_PAIRS_PER_BUFFER * len(temporaries):
            return None
        for other in live:
            interference[other].append(number)
            interference[number].append(other)
        live.append(number)
    return interference


def plan_by_reuse(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Gives each buffer the place of a dead one of the same size, or else a new one at the end.

    This linear scan serves graphs whose interference graph would be too large.
    """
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
