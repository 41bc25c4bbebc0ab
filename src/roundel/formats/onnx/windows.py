"""Describes the sliding windows of convolutions and pools, along the last axes of a tensor."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from roundel.formats.onnx.arrays import pad, strided_slice
from roundel.formats.onnx.registry import OnnxNode
from roundel.formats.onnx.values import static_dim
from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.ops.core.builder import Value
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import MAX_WINDOW_SPAN, Padding, WindowAxis

#: Where a window is decomposed tap by tap, the most taps along one axis.
MAX_DECOMPOSED_TAPS = 1024

Pads = list[tuple[int, int]]


class Window(NamedTuple):
    window_axes: Sequence[WindowAxis]
    #: None if they are those of SAME padding, which may depend on a dynamic dimension.
    explicit: Pads | None

    def pads(self, x: Value) -> Pads:
        if self.explicit is not None:
            return self.explicit
        return _same_pads(self.window_axes, x.shape[2:])

    @property
    def planar(self) -> tuple[WindowAxis, WindowAxis]:
        """The window along rows and columns. One axis counts as an image of one row."""
        rows, columns = [WindowAxis(1), *self.window_axes][-2:]
        return rows, columns


def _same_pads(window_axes: Sequence[WindowAxis], dims: Sequence[Dim]) -> Pads:
    return [
        window_axis.pads(
            static_dim(dim) if window_axis.stride > 1 else window_axis.span, Padding.SAME
        )
        for window_axis, dim in zip(window_axes, dims, strict=True)
    ]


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


def explicit_pads(node: OnnxNode, count: int) -> Pads:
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
        return Window(window_axes, [pair[::-1] for pair in _same_pads(window_axes, dims)])
    return Window(
        window_axes, explicit_pads(node, len(taps)) if mode == "NOTSET" else [(0, 0)] * len(taps)
    )


def equals_same_padding(window: Window, x: Value) -> bool:
    """Whether SAME padding gives the window's own outputs."""
    if window.explicit is None:
        return True
    for window_axis, dim, (before, after) in zip(
        window.window_axes, x.shape[2:], window.explicit, strict=True
    ):
        if window_axis.stride > 1 and not isinstance(dim, int):
            return False
        count = dim if isinstance(dim, int) else window_axis.span
        outputs = (count + before + after - window_axis.span) // window_axis.stride + 1
        if (before, outputs) != (
            window_axis.pads(count, Padding.SAME)[0],
            ceil_div(count, window_axis.stride),
        ):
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
    x = pad(x, window.pads(x), fill_value)
    for axis, window_axis in enumerate(window.window_axes, x.rank - len(window.window_axes)):
        x = reduce(lambda a, b: a.apply(op, b), taps_of(x, axis, window_axis))
    return x


def as_image(x: Value) -> Value:
    """Returns x in NHWC, with a single spatial axis as one row."""
    return (x.expand_dims(2) if x.rank == 3 else x).moveaxis(1, -1)


def from_image(image: Value, rank: int) -> Value:
    x = image.moveaxis(-1, 1)
    return x.squeeze(2) if rank == 3 else x
