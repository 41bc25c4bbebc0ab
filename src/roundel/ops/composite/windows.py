"""Describes the sliding windows of convolutions and pools, along the last axes of a tensor."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, is_static
from roundel.ops.composite.padding import Pads, pad_by, strided_slice
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import MAX_WINDOW_SPAN, Padding, WindowAxis
from roundel.ops.core.value import Value

#: Where a window is decomposed tap by tap, the most taps along one axis.
MAX_DECOMPOSED_TAPS = 1024


class Window(NamedTuple):
    window_axes: Sequence[WindowAxis]
    #: None if they are those of SAME padding, which may depend on a dynamic dimension.
    explicit: Pads | None

    def pads(self, x: Value) -> Pads:
        if self.explicit is not None:
            return self.explicit
        return same_pads(self.window_axes, x.shape[2:], is_lower=False)

    @property
    def planar(self) -> tuple[WindowAxis, WindowAxis]:
        """The window along rows and columns. One axis counts as an image of one row."""
        rows, columns = [WindowAxis(1), *self.window_axes][-2:]
        return rows, columns


def checked_window_axes(
    taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[WindowAxis]:
    window_axes = [WindowAxis(*entry) for entry in zip(taps, strides, dilations, strict=True)]
    expect(window_axes, "its window has no axes")
    for window_axis in window_axes:
        expect(
            min(window_axis) > 0 and max(window_axis.span, window_axis.stride) <= MAX_WINDOW_SPAN,
            f"its window's sizes, strides and dilations must be from 1 to {MAX_WINDOW_SPAN}",
        )
    return window_axes


def same_pads(window_axes: Sequence[WindowAxis], dims: Sequence[Dim], *, is_lower: bool) -> Pads:
    pads: Pads = []
    for window_axis, dim in zip(window_axes, dims, strict=True):
        before, after = window_axis.pads(dim, Padding.SAME)[:: -1 if is_lower else 1]
        # A fixed total keeps the padded size simple, and no window reaches the surplus.
        pads.append(
            (before, after if is_static([before, after]) else window_axis.span - 1 - before)
        )
    return pads


def equals_same_padding(window: Window, x: Value) -> bool:
    """Whether SAME padding gives the window's own outputs."""
    if window.explicit is None:
        return True
    for window_axis, dim, (before, after) in zip(
        window.window_axes, x.shape[2:], window.explicit, strict=True
    ):
        # Of all dynamic sizes, these two need the least and the most padding.
        whole = window_axis.span * window_axis.stride
        for count in [dim] if isinstance(dim, int) else [whole, whole + 1]:
            outputs = (count + before + after - window_axis.span) // window_axis.stride + 1
            same_before, _ = window_axis.pads(count, Padding.SAME)
            if (before, outputs) != (same_before, ceil_div(count, window_axis.stride)):
                return False
    return True


def taps_of(x: Value, axis: int, window_axis: WindowAxis) -> Iterator[Value]:
    """Yields the strided slice that each tap reads, along an axis that is already padded."""
    expect(
        window_axis.taps <= MAX_DECOMPOSED_TAPS,
        f"its window has {window_axis.taps} taps along an axis; the limit is {MAX_DECOMPOSED_TAPS}",
    )
    window_axis.outputs(x.shape[axis], Padding.VALID)
    for offset in range(0, window_axis.span, window_axis.dilation):
        yield strided_slice(
            x, {axis: slice(offset, offset + 1 - window_axis.span or None, window_axis.stride)}
        )


def reduce_window(op: str, x: Value, window: Window, fill_value: Value | float) -> Value:
    """Reduces each window with an associative and commutative operator, axis by axis."""
    x = pad_by(x, window.pads(x), fill_value)
    for axis, window_axis in enumerate(window.window_axes, x.rank - len(window.window_axes)):
        x = reduce(lambda a, b: a.apply(op, b), taps_of(x, axis, window_axis))
    return x


def as_image(x: Value) -> Value:
    """Returns x in NHWC, with a single spatial axis as one row."""
    return (x.expand_dims(2) if x.rank == 3 else x).moveaxis(1, -1)


def from_image(image: Value, rank: int) -> Value:
    x = image.moveaxis(-1, 1)
    return x.squeeze(2) if rank == 3 else x
