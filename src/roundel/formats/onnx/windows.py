"""The sliding windows of convolutions and pools, along the last axes of a tensor."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from roundel.formats.onnx.arrays import cut, pad
from roundel.formats.onnx.registry import OnnxNode
from roundel.formats.onnx.values import static_dim
from roundel.ir import Dim
from roundel.ops.core.builder import Value
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import MAX_WINDOW_SPAN, Padding, WindowAxis

#: Where a window is spelled out tap by tap, the most taps along one axis.
MAX_SPELLED_TAPS = 1024

Margins = list[tuple[int, int]]


class Window(NamedTuple):
    window_axes: Sequence[WindowAxis]
    #: None if they are those of SAME padding, which may depend on a dynamic length.
    explicit: Margins | None

    def pads(self, x: Value) -> Margins:
        if self.explicit is not None:
            return self.explicit
        return _same_margins(self.window_axes, x.shape[2:])

    @property
    def planar(self) -> tuple[WindowAxis, WindowAxis]:
        """One axis counts as an image of one row."""
        down, across = [WindowAxis(1), *self.window_axes][-2:]
        return down, across


def _same_margins(slides: Sequence[WindowAxis], lengths: Sequence[Dim]) -> Margins:
    return [
        slide.pads(static_dim(dim) if slide.stride > 1 else slide.span, Padding.SAME)
        for slide, dim in zip(slides, lengths, strict=True)
    ]


def slides_of(node: OnnxNode, taps: Sequence[int]) -> list[WindowAxis]:
    ones = [1] * len(taps)
    entries = zip(taps, node.get("strides") or ones, node.get("dilations") or ones, strict=True)
    slides = [WindowAxis(*entry) for entry in entries]
    expect(slides, "its window has no axes")
    for slide in slides:
        expect(
            min(slide) > 0 and max(slide.span, slide.stride) <= MAX_WINDOW_SPAN,
            f"its window's lengths, strides and dilations must be from 1 to {MAX_WINDOW_SPAN}",
        )
    return slides


def given_margins(node: OnnxNode, count: int) -> Margins:
    pads = node.get("pads") or [0] * 2 * count
    return list(zip(pads[:count], pads[count:], strict=True))


def automatic_padding(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"


def window_of(node: OnnxNode, x: Value, taps: Sequence[int]) -> Window:
    expect(len(taps) == x.rank - 2, f"a window of {len(taps)} axes does not suit tensor {x.tensor}")
    slides, lengths, mode = slides_of(node, taps), x.shape[2:], automatic_padding(node)
    if mode == "SAME_UPPER":
        return Window(slides, None)
    if mode == "SAME_LOWER":
        return Window(slides, [margin[::-1] for margin in _same_margins(slides, lengths)])
    return Window(
        slides, given_margins(node, len(taps)) if mode == "NOTSET" else [(0, 0)] * len(taps)
    )


def is_same(window: Window, x: Value) -> bool:
    """Whether SAME padding gives the window's own outputs."""
    if window.explicit is None:
        return True
    for slide, dim, (before, after) in zip(
        window.window_axes, x.shape[2:], window.explicit, strict=True
    ):
        if slide.stride > 1 and not isinstance(dim, int):
            return False
        count = dim if isinstance(dim, int) else slide.span
        outputs = (count + before + after - slide.span) // slide.stride + 1
        if (before, outputs) != (slide.pads(count, Padding.SAME)[0], -(-count // slide.stride)):
            return False
    return True


def taps_of(x: Value, axis: int, slide: WindowAxis) -> Iterator[Value]:
    """For each position in a window, what it meets along an axis that is padded already."""
    expect(
        slide.taps <= MAX_SPELLED_TAPS,
        f"its window has {slide.taps} taps along an axis; the limit is {MAX_SPELLED_TAPS}",
    )
    slide.outputs(x.shape[axis], Padding.VALID)
    for offset in range(0, slide.span, slide.dilation):
        yield cut(x, {axis: slice(offset, offset + 1 - slide.span or None, slide.stride)})


def combined(op: str, x: Value, window: Window, filler: float) -> Value:
    """Each window's elements under an operator that may take them in any order."""
    x = pad(x, window.pads(x), filler)
    for axis, slide in enumerate(window.window_axes, x.rank - len(window.window_axes)):
        x = reduce(lambda a, b: a.apply(op, b), taps_of(x, axis, slide))
    return x


def as_image(x: Value) -> Value:
    """With the channels last, and a single axis as one row."""
    return (x.expand_dims(2) if x.rank == 3 else x).moveaxis(1, -1)


def from_image(image: Value, rank: int) -> Value:
    x = image.moveaxis(-1, 1)
    return x.squeeze(2) if rank == 3 else x
