"""Cuts a contiguous run of symbolic length into rows of a fixed width and one shorter row.

No fixed width divides such a length, yet threads need several rows and vectors need long ones.
"""

from collections.abc import Sequence

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, as_rows, merge_axes
from roundel.lang import Index, minimum

#: The elements in a row. That is enough to hide the cost of starting one.
ROW_WIDTH = 1024
#: Rows of a multiple of this many elements fill the vectors of every target.
FULL_RUN = 64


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
