"""Reductions, running sums and rankings."""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx.arrays import length, move_axis, reduced, scalar, unsqueeze
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.formats.onnx.values import Value, where
from roundel.ir import DType
from roundel.ops.core.builder import int32s
from roundel.ops.core.checks import INDEX_CODES

Axes = Sequence[int] | Value
_SAME = {"ReduceSum": "SUM", "ReduceMean": "MEAN", "ReduceProd": "REDUCE_PROD"}


def _axes(node: OnnxNode, x: Value, given: Value | None) -> Axes:
    if given and given.size != 0:
        return given
    listed: list[int] = node.get("axes", [])
    return listed or ([] if node.get("noop_with_empty_axes") else range(x.rank))


def _reduced(node: OnnxNode, op: str, x: Value, axes: Value | None) -> Value:
    return reduced(op, x, _axes(node, x, axes), keep=bool(node["keepdims"]))


@converts(*_SAME, widening=NUMBERS)
def same(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, _SAME[node.op], x, axes)


@converts("ReduceMax", "ReduceMin", widening={})
def extreme(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    is_max = node.op == "ReduceMax"
    if x.dtype is DType.BOOL:
        return _reduced(node, "REDUCE_ANY" if is_max else "REDUCE_ALL", x, axes)
    wide = x.cast(NUMBERS.get(x.dtype, x.dtype))
    found = _reduced(node, "REDUCE_MAX" if is_max else "REDUCE_MIN", wide, axes)
    if wide.dtype is not DType.FLOAT32:
        return found if wide is x else found.clip(*x.dtype.limits).cast(x.dtype)
    # Those operators start from the end of the finite numbers, and ONNX's from infinity.
    start = -np.inf if is_max else np.inf
    is_endless = _reduced(node, "REDUCE_ALL", wide.equals(start), axes)
    return where(is_endless, start, found).cast(x.dtype)


@converts("ReduceL1", widening=NUMBERS)
def absolute_sum(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", abs(x), axes)


@converts("ReduceSumSquare", widening=NUMBERS)
def sum_of_squares(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", x * x, axes)


@converts("ReduceL2")
def euclidean_length(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return sum_of_squares(node, x.cast(DType.FLOAT32), axes).apply("SQRT").cast(x.dtype)


@converts("ReduceLogSum")
def log_of_sum(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", x, axes).apply("LOG")


@converts("ReduceLogSumExp")
def log_of_sum_of_exponentials(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    finite = x.at_most(float(np.finfo(np.float32).max))
    shifted = x - reduced("REDUCE_MAX", finite, _axes(node, x, axes), keep=True)
    return log_of_sum(node, shifted.apply("EXP"), axes) + _reduced(node, "REDUCE_MAX", finite, axes)


def first_extreme(op: str, x: Value, axis: int, dtype: DType) -> Value:
    return x.apply(op, int32s(x.axis(axis)), dtype=dtype, output_type=INDEX_CODES[dtype])


@converts("ArgMax", "ArgMin")
def index_of_extreme(node: OnnxNode, x: Value) -> Value:
    axis, op = x.axis(node["axis"]), "ARG_MAX" if node.op == "ArgMax" else "ARG_MIN"
    if node.get("select_last_index"):
        last = (length(node.builder, x.shape[axis]) - 1).cast(DType.INT64)
        index = last - first_extreme(op, x.apply("REVERSE_V2", int32s([axis])), axis, DType.INT64)
    else:
        index = first_extreme(op, x, axis, DType.INT64)
    return unsqueeze(index, axis) if node["keepdims"] else index


@converts("CumSum")
def running_sum(node: OnnxNode, x: Value, axis: Value) -> Value:
    index, exclusive = scalar(axis).cast(DType.INT32), bool(node["exclusive"])
    return x.apply(
        "CUMSUM", index, shape=x.shape, exclusive=exclusive, reverse=bool(node["reverse"])
    )


@converts("TopK", widening={})
def top_k(node: OnnxNode, x: Value, k: Value | None = None) -> list[Value]:
    count = scalar(k).cast(DType.INT32) if k else x.of(int32s(node["k"]))
    rows = move_axis(x.cast(NUMBERS.get(x.dtype, x.dtype)), node["axis"], -1)

    def ordered(value: Value) -> Value:
        """Its own inverse. The least integer has no negative."""
        if node.get("largest", 1):
            return value
        return -value if value.dtype is DType.FLOAT32 else -1 - value

    types = [(rows.dtype, None), (DType.INT32, None)]
    shapes = [[*rows.shape[:-1], *count.lengths]] * 2
    outputs = node.builder.add("TOPK_V2", [ordered(rows).tensor, count.tensor], types, shapes)
    values, indices = (move_axis(Value(node.builder, t), -1, node["axis"]) for t in outputs)
    return [ordered(values).cast(x.dtype), indices.cast(DType.INT64)]
