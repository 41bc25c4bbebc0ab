"""Vectorizes contiguous runs of symbolic length, which no fixed width divides.

Threads need several rows and vectors need long ones, so a run is cut into rows of a fixed width and
one shorter row. The tail of a row is one masked vector, on targets that have masks.
"""

from collections.abc import Iterator, Sequence

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, as_rows, merge_axes
from roundel.lang import Index, Value, minimum

#: The elements in a row. That is enough to hide the cost of starting one.
ROW_WIDTH = 1024
#: Rows of a multiple of this many elements fill the vectors of every target.
FULL_RUN = 64
#: Without masks, a tail goes by vectors of this many lanes and then by elements.
_TAIL_LANES = 4


def as_ragged_rows(views: Sequence[View]) -> tuple[list[View], Dim | None]:
    """Works like `as_rows`, and also returns the total length if the last row may be short."""
    rows, merged = as_rows(views), merge_axes(views)
    if merged[0].rank != 1 or any(view.strides[0] not in (0, 1) for view in merged):
        return rows, None
    (length,), width = merged[0].shape, rows[0].shape[-1]
    if isinstance(length, int) or (isinstance(width, int) and width % FULL_RUN == 0):
        return rows, None
    return [view.divided(0, ceil_div(length, ROW_WIDTH), ROW_WIDTH) for view in merged], length


def row_length(builder: KernelBuilder, row: Index, width: Dim, total: Dim | None) -> Index:
    """Returns the elements in one row. `total` counts those of all rows, if they are ragged."""
    full = builder.size(width)
    return full if total is None else minimum(builder.size(total) - row * full, full)


def sweep_row(
    builder: KernelBuilder, length: Index, lanes: int, vectors: int = 1, *, may_mask: bool = True
) -> Iterator[tuple[Index, int, Value | None]]:
    """Sweeps a row by up to `vectors` vectors, and yields each tile's start, size and limit.

    Only a masked tail has a limit, which is the number of its lanes that are in the row.
    """
    sizes = (vectors * lanes, lanes) if lanes > 1 else (1,)
    if isinstance(length, int) or not (may_mask and builder.isa.has_masks and lanes > 1):
        for position, size in builder.sweep(0, length, *sizes, min(lanes, _TAIL_LANES)):
            yield position, size, None
        return
    start: Index = 0
    for size in dict.fromkeys(sizes):
        end = length - length % size
        with builder.loop(start, end, size) as position:
            yield position, size, None
        start = end
    with builder.when(length > start):
        yield start, lanes, length - start


def sweep_blocks(
    builder: KernelBuilder, length: Index, lanes: int, views: Sequence[View]
) -> Iterator[tuple[Index, list[ChannelBlock]]]:
    """Sweeps the last axis of the views by a few vectors at a time, and yields their blocks."""
    may_mask = all(view.strides[-1] in (0, 1) for view in views)
    for position, size, limit in sweep_row(builder, length, lanes, 4, may_mask=may_mask):
        yield position, [block._replace(limit=limit) for block in blocks_of(size, lanes)]
