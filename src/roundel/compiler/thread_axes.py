"""Chooses the axis that threads divide, where a kernel's own rows would divide badly.

A small, deep image is divided by slices of its channels. An elementwise kernel or a copy gets more
rows, where coalescing its axes has left only one long row, or one for each of three colours.
"""

from dataclasses import replace
from math import isqrt

from roundel.ir.dims import size_hint
from roundel.kernels.conv.depthwise import Depthwise
from roundel.kernels.conv.depthwise_dot import DepthwiseDot
from roundel.kernels.copy import Copy
from roundel.kernels.images.channel_slices import (
    SLICE,
    ChannelSlices,
    FillBorderSlices,
    can_slice,
    first_slice,
    slice_count,
    slice_steps,
)
from roundel.kernels.kernel import Kernel, map_views, views_in
from roundel.kernels.layout import FillBorder
from roundel.kernels.map import Map
from roundel.kernels.ragged_rows import FULL_RUN
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target

#: So many rows for each thread divide about evenly, and leave some to steal.
_ROWS_PER_THREAD = 8
#: The least width of rows that end in a part of a vector.
_MIN_RAGGED_WIDTH = 3 * FULL_RUN


def divided_for_threads(kernel: Kernel, target: Target) -> Kernel:
    """Returns a kernel that computes the same, with other rows if those divide better."""
    if isinstance(kernel, Depthwise | DepthwiseDot):
        return _depthwise_by_channels(kernel, target) or kernel
    if isinstance(kernel, FillBorder) and slice_count(kernel.image.shape):
        return FillBorderSlices(kernel.image, require_static(kernel.head), kernel.fill)
    if isinstance(kernel, Map | Copy) and kernel.ragged_length is None:
        return _with_other_rows(kernel, target.options.threads)
    return kernel


def _depthwise_by_channels(kernel: Depthwise | DepthwiseDot, target: Target) -> Kernel | None:
    window, epilogue = kernel.window, kernel.epilogue
    count = slice_count(window.image.shape)
    sliced = kernel if isinstance(kernel, Depthwise) else (window, epilogue.output)
    if window.staging or not can_slice(sliced, count):
        return None
    if isinstance(kernel, Depthwise):
        return ChannelSlices.of(first_slice(kernel), count, slice_steps(kernel))
    # Its constants are packed by strips, each a vector of bytes.
    strips = SLICE // (4 * target.isa.lanes)
    constants = views_in((kernel.weights, kernel.bias, epilogue.expression))
    steps = slice_steps((window, epilogue.output)) | {v: strips * v.strides[0] for v in constants}
    output = first_slice(epilogue.output)
    first = replace(kernel, window=first_slice(window), epilogue=replace(epilogue, output=output))
    return ChannelSlices.of(first, count, steps)


def _with_other_rows(kernel: Map | Copy, threads: int) -> Kernel:
    """Swaps the first two axes or cuts the rows into pieces, if that balances the threads."""
    views = views_in(kernel)
    rows, second, *others = shape = views[0].shape
    is_plain_copy = all(v.strides[-1] in (0, 1) for v in views) and size_hint(shape[-1]) >= FULL_RUN
    if any(view.shape != shape for view in views) or not (isinstance(kernel, Map) or is_plain_copy):
        return kernel
    # Only an operand with one value for each channel shows that the rows are pixels.
    has_channels = not others and any(view.strides == (0, 1) for view in views)
    if has_channels and isinstance(kernel, Map) and slice_count(shape):
        return map_views(kernel, lambda view: _in_pieces(view, SLICE))
    if not isinstance(rows, int) or rows % threads == 0 or rows > max(threads // 2, 3):
        return kernel
    if others and size_hint(second) > rows:
        return map_views(kernel, lambda view: view.transposed([1, 0, *range(2, view.rank)]))
    if others or not isinstance(second, int):
        return kernel
    width = _piece_width(second, threads * _ROWS_PER_THREAD)
    return map_views(kernel, lambda v: _in_pieces(v, width)) if second // width > rows else kernel


def _in_pieces(matrix: View, width: int) -> View:
    """Cuts a matrix's rows into pieces, and makes the pieces the first axis."""
    (rows, length), (row_stride, stride) = matrix.shape, matrix.strides
    pieces = matrix.restrided((length // width, rows, width), (width * stride, row_stride, stride))
    return pieces.at(0, 1) if rows == 1 else pieces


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
