"""Converts reductions, cumulative sums and products, ArgMax, ArgMin and TopK."""

from collections.abc import Sequence

import numpy as np

from roundel.formats.onnx.arrays import reduce_axes, scalar
from roundel.formats.onnx.converters.bitwise import from_signed_order, with_signed_order
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.formats.onnx.values import symbolic_elements
from roundel.ir import DType, Tensor
from roundel.ops.core.checks import INDEX_CODES
from roundel.ops.core.value import Value, int32s, where
from roundel.ops.math.cumprod import CUMPROD_CODE

Axes = Sequence[int] | Value
_DIRECT = {"ReduceSum": "SUM", "ReduceMean": "MEAN", "ReduceProd": "REDUCE_PROD"}


def _axes(node: OnnxNode, x: Value, given: Value | None) -> Axes:
    if given and given.size != 0:
        return given
    listed: list[int] = node.get("axes", [])
    return listed or ([] if node.get("noop_with_empty_axes") else range(x.rank))


def _reduced(node: OnnxNode, op: str, x: Value, axes: Value | None) -> Value:
    return reduce_axes(op, x, _axes(node, x, axes), keepdims=bool(node["keepdims"]))


@converts(*_DIRECT, widening=NUMBERS)
def direct(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, _DIRECT[node.op], x, axes)


@converts("ReduceMax", "ReduceMin", widening={})
def extreme(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    is_max = node.op == "ReduceMax"
    if x.dtype is DType.BOOL:
        return _reduced(node, "REDUCE_ANY" if is_max else "REDUCE_ALL", x, axes)
    wide = x.astype(NUMBERS.get(x.dtype, x.dtype))
    found = _reduced(node, "REDUCE_MAX" if is_max else "REDUCE_MIN", wide, axes)
    if wide.dtype is not DType.FLOAT32:
        return found if wide is x else found.clip(*x.dtype.limits).astype(x.dtype)
    # Those operators start from the end of the finite numbers, and ONNX's from infinity.
    start = -np.inf if is_max else np.inf
    is_infinite = _reduced(node, "REDUCE_ALL", wide.equal(start), axes)
    return where(is_infinite, start, found).astype(x.dtype)


@converts("ReduceL1", widening=NUMBERS)
def absolute_sum(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", abs(x), axes)


@converts("ReduceSumSquare", widening=NUMBERS)
def sum_of_squares(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", x * x, axes)


@converts("ReduceL2")
def euclidean_length(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return sum_of_squares(node, x.astype(DType.FLOAT32), axes).apply("SQRT").astype(x.dtype)


@converts("ReduceLogSum")
def log_of_sum(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return _reduced(node, "SUM", x, axes).apply("LOG")


@converts("ReduceLogSumExp")
def log_of_sum_of_exponentials(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    finite = x.minimum(float(np.finfo(np.float32).max))
    shifted = x - reduce_axes("REDUCE_MAX", finite, _axes(node, x, axes), keepdims=True)
    return log_of_sum(node, shifted.apply("EXP"), axes) + _reduced(node, "REDUCE_MAX", finite, axes)


def first_extreme(op: str, x: Value, axis: int, dtype: DType) -> Value:
    return x.apply(op, int32s(x.resolve_axis(axis)), dtype=dtype, output_type=INDEX_CODES[dtype])


@converts("ArgMax", "ArgMin")
def index_of_extreme(node: OnnxNode, x: Value) -> Value:
    axis, op = x.resolve_axis(node["axis"]), "ARG_MAX" if node.op == "ArgMax" else "ARG_MIN"
    if node.get("select_last_index"):
        last = (node.builder.dim_value(x.shape[axis]) - 1).astype(DType.INT64)
        index = last - first_extreme(op, x.apply("REVERSE_V2", int32s([axis])), axis, DType.INT64)
    else:
        index = first_extreme(op, x, axis, DType.INT64)
    return index.expand_dims(axis) if node["keepdims"] else index


@converts("CumSum", "CumProd")
def cumulative(node: OnnxNode, x: Value, axis: Value) -> Value:
    op = "CUMSUM" if node.op == "CumSum" else CUMPROD_CODE
    index, exclusive = scalar(axis).astype(DType.INT32), bool(node["exclusive"])
    return x.apply(op, index, shape=x.shape, exclusive=exclusive, reverse=bool(node["reverse"]))


@converts("TopK", widening={})
def top_k(node: OnnxNode, x: Value, k: Value | None = None) -> list[Value]:
    count = scalar(k).astype(DType.INT32) if k else x.coerce(int32s(node["k"]))
    rows = with_signed_order(x.astype(NUMBERS.get(x.dtype, x.dtype))).moveaxis(node["axis"], -1)

    def ordered(value: Value) -> Value:
        """Reverses the order if the smallest are wanted. The least integer has no negative."""
        if node.get("largest", 1):
            return value
        return -value if value.dtype is DType.FLOAT32 else -1 - value

    blanks = [Tensor(node.builder.fresh_name("TOPK_V2"), t, ()) for t in (rows.dtype, DType.INT32)]
    shapes = [[*rows.shape[:-1], *symbolic_elements(count)]] * 2
    outputs = node.builder.add_all(
        "TOPK_V2", [ordered(rows).tensor, count.tensor], blanks, shapes=shapes
    )
    values, indices = (Value(node.builder, t).moveaxis(-1, node["axis"]) for t in outputs)
    return [from_signed_order(ordered(values), x.dtype), indices.astype(DType.INT64)]
