"""Describes the sliding windows of convolutions and pools, along the last axes of a tensor."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from roundel.formats.onnx.arrays import pad, strided_slice
from roundel.formats.onnx.registry import OnnxNode
from roundel.ir import Dim
from roundel.ir.dims import always_at_most, ceil_div, is_static, maximum
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import MAX_WINDOW_SPAN, Padding, WindowAxis
from roundel.ops.core.value import Value

#: Where a window is decomposed tap by tap, the most taps along one axis.
MAX_DECOMPOSED_TAPS = 1024

Pads = list[tuple[Dim, Dim]]


class Window(NamedTuple):
    window_axes: Sequence[WindowAxis]
    #: None if they are those of SAME padding, which may depend on a dynamic dimension.
    explicit: Pads | None

    def pads(self, x: Value) -> Pads:
        if self.explicit is not None:
            return self.explicit
        return _same_pads(self.window_axes, x.shape[2:], is_lower=False)

    @property
    def planar(self) -> tuple[WindowAxis, WindowAxis]:
        """The window along rows and columns. One axis counts as an image of one row."""
        rows, columns = [WindowAxis(1), *self.window_axes][-2:]
        return rows, columns


def _same_pads(window_axes: Sequence[WindowAxis], dims: Sequence[Dim], *, is_lower: bool) -> Pads:
    pads: Pads = []
    for window_axis, dim in zip(window_axes, dims, strict=True):
        before, after = window_axis.pads(dim, Padding.SAME)[:: -1 if is_lower else 1]
        # A fixed total keeps the padded size simple, and no window reaches the surplus.
        pads.append(
            (before, after if is_static([before, after]) else window_axis.span - 1 - before)
        )
    return pads


def pad_by(x: Value, pads: Pads, value: Value | float = 0) -> Value:
    """Pads the last axes like `arrays.pad`, by amounts that may be symbolic."""
    fixed = [(a, b) for a, b in pads if isinstance(a, int) and isinstance(b, int)]
    if len(fixed) == len(pads):
        return pad(x, fixed, value)
    pads = [*[(0, 0)] * (x.rank - len(pads)), *pads]
    added = [(maximum(before, 0), maximum(after, 0)) for before, after in pads]
    shape = [dim + before + after for dim, (before, after) in zip(x.shape, pads, strict=True)]
    if any(pair != (0, 0) for pair in added):
        paddings = x.builder.shape_value([n for pair in added for n in pair]).reshape([x.rank, 2])
        padded = [dim + sum(pair) for dim, pair in zip(x.shape, added, strict=True)]
        fill = [x.coerce(value)] if value else []
        x = x.apply("PADV2" if value else "PAD", paddings, *fill, shape=padded)
    if all(always_at_most(0, n) for pair in pads for n in pair):
        return x
    begin = x.builder.shape_value([maximum(-before, 0) for before, _ in pads])
    return x.apply("SLICE", begin, x.builder.shape_value(shape), shape=shape)


def window_axes_of(node: OnnxNode, taps: Sequence[int]) -> list[WindowAxis]:
    ones = [1] * len(taps)
    entries = zip(taps, node.get("strides") or ones, node.get("dilations") or ones, strict=True)
    window_axes = [WindowAxis(*entry) for entry in entries]
    expect(window_axes, "its window has no axes")
    for window_axis in window_axes:
        expect(
            min(window_axis) > 0 and max(window_axis.span, window_axis.stride) <= MAX_WINDOW_SPAN,
            f"its window's sizes, strides and dilations must be from 1 to {MAX_WINDOW_SPAN}",
        )
    return window_axes


def explicit_pads(node: OnnxNode, count: int) -> list[tuple[int, int]]:
    pads = node.get("pads") or [0] * 2 * count
    return list(zip(pads[:count], pads[count:], strict=True))


def automatic_padding(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"


def window_of(node: OnnxNode, x: Value, taps: Sequence[int]) -> Window:
    expect(len(taps) == x.rank - 2, f"a window of {len(taps)} axes does not suit tensor {x.tensor}")
    window_axes, dims, mode = window_axes_of(node, taps), x.shape[2:], automatic_padding(node)
    if mode == "SAME_UPPER":
        return Window(window_axes, None)
    if mode == "SAME_LOWER":
        return Window(window_axes, _same_pads(window_axes, dims, is_lower=True))
    pads = explicit_pads(node, len(taps)) if mode == "NOTSET" else [(0, 0)] * len(taps)
    return Window(window_axes, list(pads))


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


def reduce_window(op: str, x: Value, window: Window, fill_value: float) -> Value:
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
