"""Constants, and tensors that are made from a shape or from indices."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import count_to, fill, positions, scalar, take, unsqueeze, wrapped
from roundel.formats.onnx.converters.shaping import all_known, known_lengths
from roundel.formats.onnx.document import dtype_of
from roundel.formats.onnx.registry import NUMBERS, OnnxNode, converts
from roundel.formats.onnx.values import Value, constant, where
from roundel.ir import Dim, DType
from roundel.ops.core.checks import expect


@converts("Constant")
def literal(node: OnnxNode) -> Value:
    expect(len(node.attributes) == 1, "must have exactly one attribute")
    ((name, value),) = node.attributes.items()
    if "string" in name:
        raise UnsupportedError("of type string")
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return constant(node.builder, np.asarray(value, dtype))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    value, dims = scalar(shape.of(node.get("value", np.zeros(1, np.float32)))), known_lengths(shape)
    if (complete := all_known(dims)) is not None:
        return fill(value, complete)
    return shape.cast(DType.INT32).apply("FILL", value, dtype=value.dtype, shape=dims)


@converts("Range", widening=NUMBERS)
def arange(node: OnnxNode, *bounds: Value) -> Value:
    """RANGE refuses to be empty, and adds up rounding errors, so it only does the counting."""
    start, limit, delta = map(scalar, bounds)
    if start.dtype is DType.FLOAT32:
        count = ((limit - start) / delta).apply("CEIL").cast(DType.INT32)
    else:
        count = limit if start.number == 0 else limit - start
        count = count if delta.number == 1 else -(-count).apply("FLOOR_DIV", delta)
    known: Dim | None = known_lengths(count)[0]
    counted = count_to(count.at_least(0)) if known is None else positions(node.builder, known)
    steps = counted.cast(start.dtype) * (1 if delta.number == 1 else delta)
    return steps + (0 if start.number == 0 else start)


@converts("EyeLike", widening={})
def eye_like(node: OnnxNode, x: Value) -> Value:
    rows, columns = (positions(node.builder, dim) for dim in x.shape)
    dtype = dtype_of(node["dtype"]) if "dtype" in node.attributes else x.dtype
    return (columns - unsqueeze(rows, 1)).equals(node["k"]).cast(dtype)


@converts("OneHot", widening={})
def one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    count, indices = scalar(depth).cast(DType.INT32), indices.cast(DType.INT64)
    axis = range(indices.rank + 1)[node["axis"]]
    shape = [*indices.shape[:axis], *known_lengths(count), *indices.shape[axis:]]
    indices = wrapped(indices, count) if node.opset >= 11 else indices
    on, off = np.array(True), np.array(False)
    is_hot = indices.apply("ONE_HOT", count, on, off, dtype=DType.BOOL, shape=shape, axis=axis)
    return where(is_hot, take(values, 1), take(values, 0))
