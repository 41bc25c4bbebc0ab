"""Attaches scales to ONNX's plain integers, and converts between the 8-bit types and scales."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.formats.onnx.values import builder_of
from roundel.ir import DType, Node, Quantization, Tensor
from roundel.ops.core.value import Value

BYTES = (DType.INT8, DType.UINT8)


def same_scales(a: Quantization | None, b: Quantization | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a.scales, b.scales) and np.array_equal(a.zero_points, b.zero_points)


def emit(x: Value, op: str, dtype: DType, scales: Quantization | None, *others: Tensor) -> Value:
    return x.apply(op, *map(x.coerce, others), dtype=dtype, quantization=scales, shape=x.shape)


def with_scales(x: Value, scales: Quantization | None) -> Value:
    """Returns the same integers under another scale and zero point, or under none."""
    if same_scales(x.tensor.quantization, scales):
        return x
    composite = builder_of(x).composites.get(x.tensor)
    if (
        composite
        and composite.op == "QUANTIZE"
        and same_scales(composite.outputs[0].quantization, scales)
    ):
        real = Value(x.builder, composite.operands[0])
        return x.builder.cached(composite, lambda: emit(real, "QUANTIZE", x.dtype, scales))
    if x.array is not None:
        return Value(x.builder, replace(x.tensor, quantization=scales))
    # From one scale straight to another would be a conversion.
    x = with_scales(x, None) if scales else x
    return emit(x, "RESHAPE", x.dtype, scales, x.builder.reshape_operand(x.shape).tensor)


def shift_zero_point(scales: Quantization, source: DType, destination: DType) -> Quantization:
    """Returns the quantization that gives the same real values in the other 8-bit type."""
    offset = destination.limits[0] - source.limits[0]
    return Quantization.of(scales.scales, scales.zero_points + offset)


def requantize(x: Value, dtype: DType, scales: Quantization | None = None) -> Value:
    """Converts x to another 8-bit type and, if one is given, to another scale."""
    assert x.tensor.quantization is not None
    scales = scales or shift_zero_point(x.tensor.quantization, x.dtype, dtype)
    if x.dtype is dtype and same_scales(x.tensor.quantization, scales):
        return x
    producer = builder_of(x).producers.get(x.tensor)
    is_shift = same_scales(shift_zero_point(x.tensor.quantization, x.dtype, dtype), scales)
    if producer and producer.op == "QUANTIZE" and is_shift:
        source = Value(x.builder, producer.operands[0])
        if source.dtype is dtype and same_scales(source.tensor.quantization, scales):
            return source
    return emit(x, "QUANTIZE", dtype, scales)


def skip_sign_change(x: Value) -> Value:
    """Looks through a change between int8 and uint8, so that layers stay in the type they use."""
    producer = builder_of(x).producers.get(x.tensor)
    if producer and producer.op == "QUANTIZE" and (source := producer.operands[0]).quantization:
        shifted = shift_zero_point(source.quantization, source.dtype, x.dtype)
        if source.dtype in BYTES and same_scales(shifted, x.tensor.quantization):
            return Value(x.builder, source)
    return x


def with_scales_and_bounds(x: Value, scales: Quantization) -> Value:
    """Attaches scales as `with_scales` does, but before a Clip of the bytes, which stays in bytes.

    PyTorch writes such a Clip after each QuantizeLinear whose range is narrower than its type's.
    """
    producers, bounds = builder_of(x).producers, []
    node = producers.get(x.tensor)
    node = producers.get(node.operands[0]) if node and node.op == "CAST" else None
    while node and node.op in ("MINIMUM", "MAXIMUM"):
        bound = x.coerce(node.operands[1]).number
        if (
            bound is None
            or node.operands[1].rank
            or not x.dtype.limits[0] <= bound <= x.dtype.limits[1]
        ):
            break
        bounds.append((node.op, int(bound)))
        node = producers.get(node.operands[0])
    is_cast = node and node.op == "CAST" and node.outputs[0].dtype is DType.INT32
    if x.dtype not in BYTES or not (
        node and bounds and is_cast and node.operands[0].dtype is x.dtype
    ):
        return with_scales(x, scales)
    result = skip_sign_change(with_scales(x.coerce(node.operands[0]), scales))
    own = result.tensor.quantization
    for op, bound in reversed(bounds):
        stored = np.array(bound + result.dtype.limits[0] - x.dtype.limits[0], result.dtype.numpy)
        result = emit(
            result,
            op,
            result.dtype,
            own,
            Tensor.constant(x.builder.fresh_name("bound"), stored, own),
        )
    return result


def reemit(
    node: Node,
    inputs: Sequence[Value | Tensor | None],
    like: Value,
    scales: Quantization | None,
    dtype: DType | None = None,
) -> Value:
    """Adds a copy of the node on other inputs, with the type of `like` unless one is given."""
    tensors = [given.tensor if isinstance(given, Value) else given for given in inputs]
    options = node.options.fields if node.options else {}
    shape = node.outputs[0].shape
    output = like.builder.add(
        node.op, *tensors, dtype=dtype or like.dtype, quantization=scales, shape=shape, **options
    )
    return Value(like.builder, output)
