"""Computes a layered (Sugiyama-style) drawing of a graph: boxes in rows, and edges between.

Each box sits one row below its lowest source. The edges that leave a box for rows further down are
bundled into one trunk, which takes a narrow slot of its own in each row that it passes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

#: A box's width with the gap beside it, in pixels. It must agree with graph.js.
BOX_WIDTH = 240
_TRUNK_WIDTH = 12
#: How strongly each resists moving: trunks go round boxes, and a new trunk round everything.
_BOX_WEIGHT, _TRUNK_WEIGHT, _NEW_TRUNK_WEIGHT = 1e6, 1e3, 1.0
#: Past this many slots in all, the longest edges are drawn straight, behind the boxes.
_MAX_TRUNK_SLOTS = 200_000


class GraphLayout(NamedTuple):
    rows: list[int]
    #: The middle of each box.
    columns: list[int]
    #: For each box, the rows at which its trunk starts or shifts, with its new column.
    trunks: list[list[tuple[int, int]]]


@dataclass
class _Slot:
    wanted: float
    is_trunk: bool
    box: int
    weight: float

    @property
    def width(self) -> int:
        return _TRUNK_WIDTH if self.is_trunk else BOX_WIDTH


def lay_out(sources: Sequence[Sequence[int]]) -> GraphLayout:
    """Lays out the boxes. `sources` lists, for each box, the earlier ones that it reads."""
    consumers: list[list[int]] = [[] for _ in sources]
    for box, read in enumerate(sources):
        for source in read:
            consumers[source].append(box)
    rows = _rows(sources, consumers)
    ends = _trunk_ends(rows, consumers)
    by_row: dict[int, list[int]] = defaultdict(list)
    for box, row in enumerate(rows):
        by_row[row].append(box)

    columns = [0] * len(sources)
    trunks: list[list[tuple[int, int]]] = [[] for _ in sources]
    passing: list[int] = []
    for row in range(max(rows, default=-1) + 1):
        passing = [box for box in (*passing, *by_row[row - 1]) if ends[box] > row]
        slots = [
            _Slot(fmean(columns[source] for source in sources[box]), False, box, _BOX_WEIGHT)
            for box in by_row[row]
            if sources[box]
        ]
        # Branches meet again in the middle, so that a long graph does not drift sideways.
        if len(slots) == 1 and len(sources[slots[0].box]) > 1:
            slots[0].wanted = 0
        # A box without sources goes beside the others, without pushing them.
        edge = max((slot.wanted for slot in slots), default=0)
        slots += [_Slot(edge, False, box, 1) for box in by_row[row] if not sources[box]]
        slots += [
            _Slot(trunks[box][-1][1], True, box, _TRUNK_WEIGHT)
            if trunks[box]
            else _Slot(columns[box], True, box, _NEW_TRUNK_WEIGHT)
            for box in passing
        ]
        slots.sort(key=lambda slot: slot.wanted)
        for slot, column in zip(slots, _spread(slots), strict=True):
            if not slot.is_trunk:
                columns[slot.box] = column
            elif not trunks[slot.box] or trunks[slot.box][-1][1] != column:
                trunks[slot.box].append((row, column))
    return GraphLayout(rows, columns, trunks)


def _rows(sources: Sequence[Sequence[int]], consumers: list[list[int]]) -> list[int]:
    rows: list[int] = []
    for read in sources:
        rows.append(max((rows[source] + 1 for source in read), default=0))
    # An input comes in just above where it is first needed.
    for box, read in enumerate(sources):
        if consumers[box] and not read:
            rows[box] = min(rows[consumer] for consumer in consumers[box]) - 1
    return rows


def _trunk_ends(rows: list[int], consumers: list[list[int]]) -> list[int]:
    ends = [max((rows[consumer] for consumer in boxes), default=0) for boxes in consumers]
    slots = 0
    for box in sorted(range(len(rows)), key=lambda box: ends[box] - rows[box]):
        slots += max(ends[box] - rows[box] - 1, 0)
        if slots > _MAX_TRUNK_SLOTS:
            ends[box] = 0
    return ends


class _Block(NamedTuple):
    """Adjacent slots that move as one, as in the pool-adjacent-violators algorithm."""

    shift: float
    weight: float
    length: int


def _spread(slots: list[_Slot]) -> list[int]:
    """Returns the nearest columns at which nothing overlaps, by isotonic regression."""
    offsets: list[float] = []
    blocks: list[_Block] = []
    filled = 0
    for slot in slots:
        offsets.append(filled + slot.width / 2)
        filled += slot.width
        block = _Block(slot.wanted - offsets[-1], slot.weight, 1)
        while blocks and blocks[-1].shift > block.shift:
            other = blocks.pop()
            weight = block.weight + other.weight
            shift = (block.shift * block.weight + other.shift * other.weight) / weight
            block = _Block(shift, weight, block.length + other.length)
        blocks.append(block)
    shifts = (round(block.shift) for block in blocks for _ in range(block.length))
    return [int(shift + offset) for shift, offset in zip(shifts, offsets, strict=True)]
