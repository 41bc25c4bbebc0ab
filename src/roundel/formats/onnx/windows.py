"""Reads the sliding window of a convolution or a pool from its node's attributes."""

from collections.abc import Sequence

from roundel.formats.onnx.registry import OnnxNode
from roundel.ops.composite.windows import Window, checked_window_axes, same_pads
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import WindowAxis
from roundel.ops.core.value import Value


def window_axes_of(node: OnnxNode, taps: Sequence[int]) -> list[WindowAxis]:
    ones = [1] * len(taps)
    return checked_window_axes(taps, node.get("strides") or ones, node.get("dilations") or ones)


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
        return Window(window_axes, same_pads(window_axes, dims, is_lower=True))
    pads = explicit_pads(node, len(taps)) if mode == "NOTSET" else [(0, 0)] * len(taps)
    return Window(window_axes, list(pads))
