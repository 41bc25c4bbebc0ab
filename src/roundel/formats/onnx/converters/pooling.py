"""Pools. LiteRT's serve one or two axes without dilation; others are spelled out."""

from math import inf, prod

from roundel.formats.onnx.arrays import fill, pad, positions, reduced
from roundel.formats.onnx.registry import HALVES, OnnxNode, converts
from roundel.formats.onnx.windows import (
    Window,
    as_image,
    automatic_padding,
    combined,
    from_image,
    is_same,
    taps_of,
    window_of,
)
from roundel.ir import DType
from roundel.ops.core.builder import Value, where
from roundel.ops.core.shapes import Padding


def _overhang(node: OnnxNode, x: Value, window: Window) -> list[tuple[int, int]]:
    """The further margins that round the outputs up, short of a window of nothing but padding."""
    if not node.get("ceil_mode") or automatic_padding(node) != "NOTSET":
        return [(0, 0)] * len(window.window_axes)
    extra = []
    for slide, dim, margins in zip(window.window_axes, x.shape[2:], window.pads(x), strict=True):
        most = max(min(slide.stride - 1, slide.span - 1 - margins[1]), 0)
        needed = (slide.span - dim - sum(margins)) % slide.stride if isinstance(dim, int) else most
        extra.append((0, needed if needed <= most else 0))
    return extra


def _windows(node: OnnxNode, x: Value) -> tuple[Window, Window]:
    """As the node gives it, and with the overhang."""
    given = window_of(node, x, node["kernel_shape"])
    if given.explicit is None:
        return given, given
    is_dilated = any(slide.dilation > 1 for slide in given.window_axes)
    slides, margins = [], []
    axes = zip(
        given.window_axes, x.shape[2:], given.explicit, _overhang(node, x, given), strict=True
    )
    for slide, dim, (before, after), (_, extra) in axes:
        # Some networks pool globally by a huge window. Padding up to it would take gigabytes.
        is_lone = not is_dilated and dim + before + after + extra == slide.span
        slides.append(slide._replace(taps=slide.taps - extra) if is_lone else slide)
        margins.append((before, after if is_lone else after + extra))
    return Window(slides, given.explicit), Window(slides, margins)


def _is_builtin(window: Window) -> bool:
    return len(window.window_axes) <= 2 and all(slide.dilation == 1 for slide in window.window_axes)


def _pooled(op: str, x: Value, window: Window, padding: Padding) -> Value:
    down, across = window.planar
    image = as_image(x).apply(
        op,
        padding=padding,
        stride_h=down.stride,
        stride_w=across.stride,
        filter_height=down.taps,
        filter_width=across.taps,
    )
    return from_image(image, x.rank)


def _means(x: Value, window: Window) -> Value:
    """With all the padding counted, as zeros."""
    if _is_builtin(window):
        return _pooled("AVERAGE_POOL_2D", pad(x, window.pads(x)), window, Padding.VALID)
    return combined("ADD", x, window, 0) / prod(slide.taps for slide in window.window_axes)


@converts("MaxPool", widening={**HALVES, DType.INT8: DType.FLOAT32, DType.UINT8: DType.FLOAT32})
def max_pool(node: OnnxNode, x: Value) -> Value | list[Value]:
    _, window = _windows(node, x)
    if node.output_count > 1:
        return _maxima_and_indices(x, window, is_column_major=bool(node["storage_order"]))
    if not _is_builtin(window):
        return combined("MAXIMUM", x, window, -inf)
    if is_same(window, x):
        return _pooled("MAX_POOL_2D", x, window, Padding.SAME)
    return _pooled("MAX_POOL_2D", pad(x, window.pads(x), -inf), window, Padding.VALID)


def _maxima_and_indices(x: Value, window: Window, *, is_column_major: bool) -> list[Value]:
    """Going from the last axis to the first finds each window's first maximum."""
    order = [0, 1, *range(2, x.rank)[:: -1 if is_column_major else 1]]
    numbers = positions(x.builder, x.size).reshape([x.shape[axis] for axis in order])
    margins = window.pads(x)
    best, indices = pad(x, margins, -inf), pad(numbers.transpose(order), margins, -1)
    for axis, slide in reversed(list(enumerate(window.window_axes, 2))):
        taps = zip(taps_of(best, axis, slide), taps_of(indices, axis, slide), strict=True)
        (best, indices), *others = taps
        for value, index in others:
            wins = (value > best) | (indices < 0)
            best, indices = where(wins, value, best), where(wins, index, indices)
    return [best, indices.astype(DType.INT64)]


@converts("AveragePool")
def average_pool(node: OnnxNode, x: Value) -> Value:
    given, window = _windows(node, x)
    counts_padding = node.get("count_include_pad")
    if _is_builtin(window) and not counts_padding and is_same(window, x):
        return _pooled("AVERAGE_POOL_2D", x, window, Padding.SAME)
    means = _means(x, window)
    # PyTorch and onnxruntime never count the overhang. ONNX's own example, which is dilated, does.
    is_dilated = any(slide.dilation > 1 for slide in window.window_axes)
    counted = (
        (window if is_dilated else given).pads(x)
        if counts_padding
        else [(0, 0)] * len(window.window_axes)
    )
    if counted == window.pads(x):
        return means
    pairs = zip(window.pads(x), counted, strict=True)
    rest = window._replace(explicit=[(a - c, b - d) for (a, b), (c, d) in pairs])
    ones = pad(fill(x.coerce(1), [1, 1, *x.shape[2:]]), counted, 1)
    return means / _means(ones, rest)


@converts("LpPool")
def norm_pool(node: OnnxNode, x: Value) -> Value:
    _, window = _windows(node, x)
    sums = _means(abs(x).apply("POW", node["p"]), window) * prod(s.taps for s in window.window_axes)
    return sums.apply("POW", 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Value) -> Value:
    op = "MEAN" if node.op == "GlobalAveragePool" else "REDUCE_MAX"
    return reduced(op, x, range(2, x.rank), keep=True)


@converts("GlobalLpPool")
def global_norm_pool(node: OnnxNode, x: Value) -> Value:
    sums = reduced("SUM", abs(x).apply("POW", node["p"]), range(2, x.rank), keep=True)
    return sums.apply("POW", 1 / node["p"])
