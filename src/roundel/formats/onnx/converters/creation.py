"""Converts constants, and the operators that make a tensor from a shape or from indices."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import arange_to, fill, positions, scalar, wrap_negative
from roundel.formats.onnx.converters.shaping import all_known, known_dims
from roundel.formats.onnx.document import dtype_of
from roundel.formats.onnx.float_types import narrowed
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.ir import Dim, DType
from roundel.ops.core.checks import expect
from roundel.ops.core.value import Value, where


@converts("Constant")
def literal(node: OnnxNode) -> Value:
    expect(len(node.attributes) == 1, "must have exactly one attribute")
    ((name, value),) = node.attributes.items()
    if "string" in name:
        raise UnsupportedError("of type string")
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return node.builder.value(np.asarray(value, dtype))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    value = scalar(narrowed(shape.coerce(node.get("value", np.zeros(1, np.float32)))))
    dims = known_dims(shape)
    if (complete := all_known(dims)) is not None:
        return fill(value, complete)
    return shape.astype(DType.INT32).apply("FILL", value, dtype=value.dtype, shape=dims)


@converts("Range", widening=NUMBERS)
def arange(node: OnnxNode, *bounds: Value) -> Value:
    """RANGE refuses to be empty, and adds up rounding errors, so it only does the counting."""
    start, limit, delta = map(scalar, bounds)
    if start.dtype is DType.FLOAT32:
        count = ((limit - start) / delta).apply("CEIL").astype(DType.INT32)
    else:
        count = limit if start.number == 0 else limit - start
        count = count if delta.number == 1 else -(-count).apply("FLOOR_DIV", delta)
    known: Dim | None = known_dims(count)[0]
    counted = arange_to(count.maximum(0)) if known is None else positions(node.builder, known)
    steps = counted.astype(start.dtype) * (1 if delta.number == 1 else delta)
    return steps + (0 if start.number == 0 else start)


@converts("EyeLike", widening={})
def eye_like(node: OnnxNode, x: Value) -> Value:
    rows, columns = x.shape
    dtype = dtype_of(node["dtype"]) if "dtype" in node.attributes else x.dtype
    places, depth = positions(node.builder, rows) + int(node["k"]), node.builder.dim_value(columns)
    on, off = np.array(1, np.float32), np.array(0, np.float32)
    ones = places.apply("ONE_HOT", depth, on, off, dtype=DType.FLOAT32, shape=x.shape, axis=1)
    return ones.astype(dtype)


@converts("OneHot", widening={})
def one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    count, indices = scalar(depth).astype(DType.INT32), indices.astype(DType.INT64)
    axis = range(indices.rank + 1)[node["axis"]]
    shape = [*indices.shape[:axis], *known_dims(count), *indices.shape[axis:]]
    indices = wrap_negative(indices, count) if node.opset >= 11 else indices
    on, off = np.array(True), np.array(False)
    is_hot = indices.apply("ONE_HOT", count, on, off, dtype=DType.BOOL, shape=shape, axis=axis)
    return where(is_hot, values.take(1), values.take(0))
