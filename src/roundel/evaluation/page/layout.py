"""Places the boxes of a graph in rows, and routes its edges between them.

Each box sits one row below its lowest source. The edges that leave a box for rows further down
share one trunk, which takes a narrow place of its own in each row that it passes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

#: With the gap beside it, in pixels. graph.js draws to the same measure.
BOX_WIDTH = 240
_TRUNK_WIDTH = 12
#: How firmly each keeps its place: trunks go round boxes, and a new trunk round everything.
_BOX_WEIGHT, _TRUNK_WEIGHT, _NEW_TRUNK_WEIGHT = 1e6, 1e3, 1.0
#: Past this many places in all, the longest edges are drawn straight, behind the boxes.
_MOST_TRUNK_PLACES = 200_000


class Layout(NamedTuple):
    rows: list[int]
    #: The middle of each box.
    columns: list[int]
    #: For each box, the rows at which its trunk starts or shifts, with its new column.
    trunks: list[list[tuple[int, int]]]


@dataclass
class _Place:
    wanted: float
    is_trunk: bool
    box: int
    weight: float

    @property
    def width(self) -> int:
        return _TRUNK_WIDTH if self.is_trunk else BOX_WIDTH


def lay_out(sources: Sequence[Sequence[int]]) -> Layout:
    """`sources` lists, for each box, the earlier ones that it reads."""
    readers: list[list[int]] = [[] for _ in sources]
    for box, read in enumerate(sources):
        for source in read:
            readers[source].append(box)
    rows = _rows(sources, readers)
    ends = _trunk_ends(rows, readers)
    by_row: dict[int, list[int]] = defaultdict(list)
    for box, row in enumerate(rows):
        by_row[row].append(box)

    columns = [0] * len(sources)
    trunks: list[list[tuple[int, int]]] = [[] for _ in sources]
    passing: list[int] = []
    for row in range(max(rows, default=-1) + 1):
        passing = [box for box in (*passing, *by_row[row - 1]) if ends[box] > row]
        places = [
            _Place(fmean(columns[source] for source in sources[box]), False, box, _BOX_WEIGHT)
            for box in by_row[row]
            if sources[box]
        ]
        # Branches meet again in the middle, so that a long graph does not drift sideways.
        if len(places) == 1 and len(sources[places[0].box]) > 1:
            places[0].wanted = 0
        # What reads nothing goes beside the others, without pushing them.
        edge = max((place.wanted for place in places), default=0)
        places += [_Place(edge, False, box, 1) for box in by_row[row] if not sources[box]]
        places += [
            _Place(trunks[box][-1][1], True, box, _TRUNK_WEIGHT)
            if trunks[box]
            else _Place(columns[box], True, box, _NEW_TRUNK_WEIGHT)
            for box in passing
        ]
        places.sort(key=lambda place: place.wanted)
        for place, column in zip(places, _spread(places), strict=True):
            if not place.is_trunk:
                columns[place.box] = column
            elif not trunks[place.box] or trunks[place.box][-1][1] != column:
                trunks[place.box].append((row, column))
    return Layout(rows, columns, trunks)


def _rows(sources: Sequence[Sequence[int]], readers: list[list[int]]) -> list[int]:
    rows: list[int] = []
    for read in sources:
        rows.append(max((rows[source] + 1 for source in read), default=0))
    # An input comes in just above where it is first needed.
    for box, read in enumerate(sources):
        if readers[box] and not read:
            rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return rows


def _trunk_ends(rows: list[int], readers: list[list[int]]) -> list[int]:
    ends = [max((rows[reader] for reader in boxes), default=0) for boxes in readers]
    places = 0
    for box in sorted(range(len(rows)), key=lambda box: ends[box] - rows[box]):
        places += max(ends[box] - rows[box] - 1, 0)
        if places > _MOST_TRUNK_PLACES:
            ends[box] = 0
    return ends


class _Block(NamedTuple):
    """Places that touch, and so move as one."""

    shift: float
    weight: float
    length: int


def _spread(places: list[_Place]) -> list[int]:
    """The columns nearest to those wanted at which nothing overlaps: an isotonic regression."""
    offsets: list[float] = []
    blocks: list[_Block] = []
    filled = 0
    for place in places:
        offsets.append(filled + place.width / 2)
        filled += place.width
        block = _Block(place.wanted - offsets[-1], place.weight, 1)
        while blocks and blocks[-1].shift > block.shift:
            other = blocks.pop()
            weight = block.weight + other.weight
            shift = (block.shift * block.weight + other.shift * other.weight) / weight
            block = _Block(shift, weight, block.length + other.length)
        blocks.append(block)
    shifts = (round(block.shift) for block in blocks for _ in range(block.length))
    return [int(shift + offset) for shift, offset in zip(shifts, offsets, strict=True)]
