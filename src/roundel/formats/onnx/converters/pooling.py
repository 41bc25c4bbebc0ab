"""Converts pools. LiteRT's take one or two axes without dilation; others are decomposed."""

from math import inf, prod

from roundel.formats.onnx.arrays import fill, positions, reduce_axes
from roundel.formats.onnx.converters.quantization import dequantize, on_axis, quantize
from roundel.formats.onnx.quantized_values import with_scales
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.windows import automatic_padding, explicit_pads, window_of
from roundel.ir import DType
from roundel.ops.composite.padding import Pads, pad_by
from roundel.ops.composite.windows import (
    Window,
    as_image,
    equals_same_padding,
    from_image,
    reduce_window,
    taps_of,
)
from roundel.ops.core.shapes import Padding
from roundel.ops.core.value import Value, where


def _overhang(node: OnnxNode, x: Value, window: Window) -> list[tuple[int, int]]:
    """Returns the extra pads for `ceil_mode`, short of a window of nothing but padding."""
    if not node.get("ceil_mode") or automatic_padding(node) != "NOTSET":
        return [(0, 0)] * len(window.window_axes)
    given, extra = explicit_pads(node, len(window.window_axes)), []
    for window_axis, dim, pads in zip(window.window_axes, x.shape[2:], given, strict=True):
        most = max(min(window_axis.stride - 1, window_axis.span - 1 - pads[1]), 0)
        needed = (
            (window_axis.span - dim - sum(pads)) % window_axis.stride
            if isinstance(dim, int)
            else most
        )
        extra.append((0, needed if needed <= most else 0))
    return extra


def _windows(node: OnnxNode, x: Value) -> tuple[Window, Window]:
    """Returns the window as the node gives it, and with the overhang of `ceil_mode`."""
    given = window_of(node, x, node["kernel_shape"])
    if given.explicit is None:
        return given, given
    is_dilated = any(window_axis.dilation > 1 for window_axis in given.window_axes)
    window_axes = []
    pads: Pads = []
    axes = zip(
        given.window_axes, x.shape[2:], given.explicit, _overhang(node, x, given), strict=True
    )
    for window_axis, dim, (before, after), (_, extra) in axes:
        # Some networks pool globally by a huge window. Padding up to it would take gigabytes.
        is_lone = not is_dilated and dim + before + after + extra == window_axis.span
        window_axes.append(
            window_axis._replace(taps=window_axis.taps - extra) if is_lone else window_axis
        )
        pads.append((before, after if is_lone else after + extra))
    return Window(window_axes, given.explicit), Window(window_axes, pads)


def _is_builtin(window: Window) -> bool:
    return len(window.window_axes) <= 2 and all(
        window_axis.dilation == 1 for window_axis in window.window_axes
    )


def _pooled(op: str, x: Value, window: Window, padding: Padding) -> Value:
    rows, columns = window.planar
    image = as_image(x).apply(
        op,
        padding=padding,
        stride_h=rows.stride,
        stride_w=columns.stride,
        filter_height=rows.taps,
        filter_width=columns.taps,
    )
    return from_image(image, x.rank)


def _means(x: Value, window: Window) -> Value:
    """Averages each window, counting all the padding as zeros."""
    if _is_builtin(window):
        return _pooled("AVERAGE_POOL_2D", pad_by(x, window.pads(x)), window, Padding.VALID)
    return reduce_window("ADD", x, window, 0) / prod(
        window_axis.taps for window_axis in window.window_axes
    )


@converts("MaxPool")
def max_pool(node: OnnxNode, x: Value) -> Value | list[Value]:
    if x.dtype not in (DType.INT8, DType.UINT8):
        return _max_pool(node, x)
    # On a scale of 1 the pool becomes an integer one, wherever there is such.
    plain, unit = on_axis(node, 0), (node.builder.value(1.0), x.coerce(0))
    pooled = _max_pool(node, dequantize(plain, x, *unit))
    maxima, *indices = [pooled] if isinstance(pooled, Value) else pooled
    return [with_scales(quantize(plain, maxima, *unit), None), *indices]


def _max_pool(node: OnnxNode, x: Value) -> Value | list[Value]:
    _, window = _windows(node, x)
    if node.output_count > 1:
        return _maxima_and_indices(x, window, is_column_major=bool(node["storage_order"]))
    if not _is_builtin(window):
        return reduce_window("MAXIMUM", x, window, -inf)
    if equals_same_padding(window, x):
        return _pooled("MAX_POOL_2D", x, window, Padding.SAME)
    return _pooled("MAX_POOL_2D", pad_by(x, window.pads(x), -inf), window, Padding.VALID)


def _maxima_and_indices(x: Value, window: Window, *, is_column_major: bool) -> list[Value]:
    """Going from the last axis to the first finds each window's first maximum."""
    order = [0, 1, *range(2, x.rank)[:: -1 if is_column_major else 1]]
    numbers = positions(x.builder, x.size).reshape([x.shape[axis] for axis in order])
    pads = window.pads(x)
    best, indices = pad_by(x, pads, -inf), pad_by(numbers.transpose(order), pads, -1)
    for axis, window_axis in reversed(list(enumerate(window.window_axes, 2))):
        taps = zip(
            taps_of(best, axis, window_axis), taps_of(indices, axis, window_axis), strict=True
        )
        (best, indices), *others = taps
        for value, index in others:
            wins = (value > best) | (indices < 0)
            best, indices = where(wins, value, best), where(wins, index, indices)
    return [best, indices.astype(DType.INT64)]


@converts("AveragePool")
def average_pool(node: OnnxNode, x: Value) -> Value:
    given, window = _windows(node, x)
    counts_padding = node.get("count_include_pad")
    if _is_builtin(window) and not counts_padding and equals_same_padding(window, x):
        return _pooled("AVERAGE_POOL_2D", x, window, Padding.SAME)
    means = _means(x, window)
    # PyTorch and onnxruntime never count the overhang. ONNX's own example, which is dilated, does.
    is_dilated = any(window_axis.dilation > 1 for window_axis in window.window_axes)
    counted: Pads = (
        (window if is_dilated else given).pads(x)
        if counts_padding
        else [(0, 0)] * len(window.window_axes)
    )
    if counted == window.pads(x):
        return means
    pairs = zip(window.pads(x), counted, strict=True)
    rest = window._replace(explicit=[(a - c, b - d) for (a, b), (c, d) in pairs])
    ones = pad_by(fill(x.coerce(1), [1, 1, *x.shape[2:]]), counted, 1)
    return means / _means(ones, rest)


@converts("LpPool")
def norm_pool(node: OnnxNode, x: Value) -> Value:
    _, window = _windows(node, x)
    sums = _means(abs(x).apply("POW", node["p"]), window) * prod(s.taps for s in window.window_axes)
    return sums.apply("POW", 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Value) -> Value:
    op = "MEAN" if node.op == "GlobalAveragePool" else "REDUCE_MAX"
    return reduce_axes(op, x, range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_norm_pool(node: OnnxNode, x: Value) -> Value:
    sums = reduce_axes("SUM", abs(x).apply("POW", node["p"]), range(2, x.rank), keepdims=True)
    return sums.apply("POW", 1 / node["p"])
