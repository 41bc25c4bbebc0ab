"""Gives more rows to an elementwise kernel or a copy that has too few for the threads.

Coalescing a tensor's axes may leave only one long row, or one for each of three colours.
"""

from math import isqrt

from roundel.ir.dims import size_hint
from roundel.kernels.copy import Copy
from roundel.kernels.kernel import Kernel, map_views, views_in
from roundel.kernels.map import Map
from roundel.kernels.ragged_rows import FULL_RUN
from roundel.kernels.view import View

#: So many rows for each thread divide about evenly, and leave some to steal.
_ROWS_PER_THREAD = 8
#: The least width of rows that end in a part of a vector.
_MIN_RAGGED_WIDTH = 3 * FULL_RUN


def with_enough_rows(kernel: Kernel, threads: int) -> Kernel:
    """Returns a kernel that computes the same, with another first axis if that divides better."""
    if not isinstance(kernel, Map | Copy) or kernel.ragged_length is not None:
        return kernel
    views = views_in(kernel)
    rows, second, *others = shape = views[0].shape
    if not isinstance(rows, int) or rows % threads == 0 or rows > max(threads // 2, 3):
        return kernel
    is_plain_copy = all(v.strides[-1] in (0, 1) for v in views) and size_hint(shape[-1]) >= FULL_RUN
    if any(view.shape != shape for view in views) or not (isinstance(kernel, Map) or is_plain_copy):
        return kernel
    if others and size_hint(second) > rows:
        return map_views(kernel, lambda view: view.transposed([1, 0, *range(2, view.rank)]))
    if others or not isinstance(second, int):
        return kernel
    width = _piece_width(second, threads * _ROWS_PER_THREAD)
    if second // width <= rows:
        return kernel

    def split(view: View) -> View:
        row_stride, stride = view.strides
        pieces = view.restrided(
            (second // width, rows, width), (width * stride, row_stride, stride)
        )
        return pieces.at(0, 1) if rows == 1 else pieces

    return map_views(kernel, split)


def _piece_width(length: int, wanted: int) -> int:
    """Returns a divisor of `length` for about `wanted` pieces, in whole vectors if it can."""
    small = [n for n in range(1, isqrt(length) + 1) if length % n == 0]
    divisors = [*small, *(length // n for n in small)]
    widths = [n for n in divisors if n % FULL_RUN == 0 or n >= _MIN_RAGGED_WIDTH]
    return max(
        widths,
        key=lambda n: (min(length // n, wanted), n % FULL_RUN == 0, n),
        default=max(length, 1),
    )
