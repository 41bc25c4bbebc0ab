"""Divides the work on a small, deep image among threads by its channels, and not its rows.

The few rows of such an image divide badly, and most would be shared with a neighbouring thread. Its
GEMMs split the channels anyway, so a thread that keeps to them finds its inputs in its own cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TypeVar

from roundel.ir import Dim, Shape
from roundel.ir.dims import is_static
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views, views_in
from roundel.kernels.view import View, require_static

#: The channels in a slice: whole cache lines and whole vectors, of any type.
SLICE = 64
_CHANNELS_PER_PIXEL = 8
_FEWEST_PIXELS, _FEWEST_CHANNELS = 4, 256

_Holder = TypeVar("_Holder")


def is_small_and_deep(shape: Shape) -> bool:
    """Checks whether threads should each hold some of a tensor's channels, its last axis."""
    if not is_static(shape):
        return False
    *others, channels = map(require_static, shape)
    return channels >= _FEWEST_CHANNELS and (
        _FEWEST_PIXELS <= prod(others) <= channels // _CHANNELS_PER_PIXEL
    )


def slice_count(shape: Shape) -> int:
    """Returns how many slices to divide a tensor into, or 0 if it should go by rows."""
    count, rest = divmod(require_static(shape[-1]), SLICE) if is_small_and_deep(shape) else (0, 0)
    return 0 if rest else count


def can_slice(holder: object, count: int) -> bool:
    """Checks that the last axis of every view is the channels, in so many slices."""
    return count > 0 and all(view.shape[-1:] == (count * SLICE,) for view in views_in(holder))


def first_slice(holder: _Holder) -> _Holder:
    """Cuts the last axis of every view down to the first slice."""
    return map_views(holder, lambda view: view.sliced(view.rank - 1, 0, SLICE))


def slice_steps(holder: object) -> dict[View, Dim]:
    """Returns how far apart the slices of each view are."""
    return {view: SLICE * view.strides[-1] for view in views_in(holder)}


@dataclass(frozen=True)
class ChannelSlices(Kernel):
    """Repeats the kernel of one slice of the channels. Its rows are the slices."""

    first: Kernel
    count: int
    #: A view of each buffer, and the elements by which it moves from one slice to the next.
    steps: tuple[tuple[View, Dim], ...]

    @classmethod
    def of(cls, first: Kernel, count: int, steps: Mapping[View, Dim]) -> "ChannelSlices | None":
        """Returns None if two views of one buffer would have to move apart."""
        by_buffer = {view.buffer: (view, step) for view, step in steps.items()}
        if any(by_buffer[view.buffer][1] != step for view, step in steps.items()):
            return None
        return cls(first, count, tuple(by_buffer.values()))

    @property
    def rows(self) -> int:
        return self.count

    def emit(self, builder: KernelBuilder) -> None:
        rows = builder.index(0), builder.index(builder.size(self.first.rows))
        with builder.loop(builder.start, builder.stop) as number:
            shifts = {view: number * builder.size(step) for view, step in self.steps}
            with builder.part(*rows, shifts):
                self.first.emit(builder)


@dataclass(frozen=True)
class FillBorderSlices(Kernel):
    """Fills the border of images whose rows are whole pixels apart. Its rows are the slices."""

    image: View
    #: The elements before the first pixel.
    head: int
    fill: View

    @property
    def rows(self) -> int:
        return require_static(self.image.shape[-1]) // SLICE

    def emit(self, builder: KernelBuilder) -> None:
        images, height, width, depth = map(require_static, self.image.shape)
        pitch, fill = require_static(self.image.strides[1]), builder.pointer(self.fill).load()
        below = height * pitch, (height + self.image.border.bottom) * pitch
        with builder.nest([self.rows, images], ranged=True) as (number, image):
            first = builder.pointer(self.image, [image, 0, 0, number * SLICE])
            with builder.loop(-self.head, 0, depth) as pixel:
                copy_run(builder, first + pixel, fill, SLICE)
            with builder.loop(0, height) as row, builder.loop(width * depth, pitch, depth) as pixel:
                copy_run(builder, first + row * pitch + pixel, fill, SLICE)
            with builder.loop(*below, depth) as pixel:
                copy_run(builder, first + pixel, fill, SLICE)
