"""Makes integer operators of what lies between DequantizeLinear and QuantizeLinear.

The converters have emitted it in float32 by then. Working back from the QuantizeLinear, the nodes
are emitted again on stored values, and the float ones are dropped for want of readers.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import RoundelError
from roundel.formats.onnx.arrays import new_shape
from roundel.formats.onnx.values import Value
from roundel.ir import Array, DType, Node, Quantization, Tensor
from roundel.ops.fixed_point import INT32_MAX

_BYTES = (DType.INT8, DType.UINT8)
#: Operators that give the same whether their first input is quantized before or after.
_COMMUTING = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "TILE"),
    *("PAD", "PADV2", "MIRROR_PAD", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "REVERSE_V2"),
    *("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR", "RELU", "RELU6"),
}
#: Operators that take any scales, with how many of their first inputs are data.
_RESCALING = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "BATCH_MATMUL", "PRELU"), 2),
    **dict.fromkeys(("MEAN", "SUM", "LEAKY_RELU", "HARD_SWISH", "GELU"), 1),
}
#: In LiteRT these keep their input's scale.
_AVERAGING = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
#: The scale and int8 zero point that LiteRT prescribes for an output.
_PRESCRIBED = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
#: The positions of the data and the weights, and the weights' channel axis. The bias comes last.
_WEIGHTED = {
    "CONV_2D": (0, 1, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 3),
    "FULLY_CONNECTED": (0, 1, 0),
    "TRANSPOSE_CONV": (2, 1, 0),
}
#: One ONNX operator, with a few that only move data around it, comes to fewer nodes.
_MAX_CHAIN = 24


def _is_same(a: Quantization | None, b: Quantization | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a.scales, b.scales) and np.array_equal(a.zero_points, b.zero_points)


def _emit(x: Value, op: str, dtype: DType, scales: Quantization | None, *others: Tensor) -> Value:
    (output,) = x.builder.add(op, [x.tensor, *others], [(dtype, scales)], [x.shape])
    return Value(x.builder, output)


def relabelled(x: Value, scales: Quantization | None) -> Value:
    """The same stored values, under another scale and zero point or under none."""
    if _is_same(x.tensor.quantization, scales):
        return x
    meant = x.builder.meanings.get(x.tensor)
    if meant and meant.op == "QUANTIZE" and _is_same(meant.outputs[0].quantization, scales):
        if meant not in x.builder.shared:
            real = Value(x.builder, meant.operands[0])
            x.builder.shared[meant] = _emit(real, "QUANTIZE", x.dtype, scales).tensor
        return Value(x.builder, x.builder.shared[meant])
    if x.array is not None:
        return Value(x.builder, replace(x.tensor, quantization=scales))
    # From one scale straight to another would be a conversion.
    x = relabelled(x, None) if scales else x
    return _emit(x, "RESHAPE", x.dtype, scales, new_shape(x.builder, x.shape).tensor)


def _shifted(scales: Quantization, source: DType, destination: DType) -> Quantization:
    """The same numbers, in the other type of byte."""
    offset = destination.limits[0] - source.limits[0]
    return Quantization.of(scales.scales, scales.zero_points + offset)


def _converted(x: Value, dtype: DType, scales: Quantization | None = None) -> Value:
    """In another type of byte and, if one is given, on another scale."""
    assert x.tensor.quantization is not None
    scales = scales or _shifted(x.tensor.quantization, x.dtype, dtype)
    if x.dtype is dtype and _is_same(x.tensor.quantization, scales):
        return x
    made = x.builder.producers.get(x.tensor)
    is_shift = _is_same(_shifted(x.tensor.quantization, x.dtype, dtype), scales)
    if made and made.op == "QUANTIZE" and is_shift:
        source = Value(x.builder, made.operands[0])
        if source.dtype is dtype and _is_same(source.tensor.quantization, scales):
            return source
    return _emit(x, "QUANTIZE", dtype, scales)


def _unshifted(x: Value) -> Value:
    """Looks through a change between int8 and uint8, so that layers stay in the type they use."""
    made = x.builder.producers.get(x.tensor)
    if made and made.op == "QUANTIZE" and (source := made.operands[0]).quantization:
        shifted = _shifted(source.quantization, source.dtype, x.dtype)
        if source.dtype in _BYTES and _is_same(shifted, x.tensor.quantization):
            return Value(x.builder, source)
    return x


def _again(
    node: Node, inputs: Sequence[Value | Tensor | None], like: Value, scales: Quantization | None
) -> Value:
    """The node on other inputs. Its output has the type of `like`."""
    tensors = [given.tensor if isinstance(given, Value) else given for given in inputs]
    options = node.options.fields if node.options else {}
    shapes = [node.outputs[0].shape]
    (output,) = like.builder.add(node.op, tensors, [(like.dtype, scales)], shapes, **options)
    return Value(like.builder, output)


def _steps(real: Array, dtype: DType, scales: Quantization) -> Array:
    steps = np.clip(np.rint(real / scales.scales[0]) + scales.zero_points[0], *dtype.limits)
    return np.asarray(steps, dtype.numpy)


def _commuted(node: Node, x: Value) -> Value | None:
    others, scales = list(node.inputs[1:]), x.tensor.quantization
    if node.op == "PADV2":
        if (filler := node.operands[2].value) is None or scales is None:
            return None
        others[1] = Tensor.constant(node.operands[2].name, _steps(filler, x.dtype, scales), scales)
    return _again(node, [x, *others], x, scales)


def _stored(x: Value, depth: int = 0) -> Value | None:
    """The bytes that a float tensor was dequantized from, moved as it has been since."""
    node = x.maker
    if node is None or depth > _MAX_CHAIN:
        return None
    source = Value(x.builder, node.operands[0])
    if node.op == "DEQUANTIZE":
        is_usable = source.dtype in _BYTES and source.tensor.scales.size == 1
        return _unshifted(source) if is_usable else None
    if node.op in _COMMUTING and (stored := _stored(source, depth + 1)):
        return _commuted(node, stored)
    return None


def _stored_weights(weights: Value, axis: int) -> Tensor | None:
    """Constant weights as int8 without zero points if that holds them, and otherwise as uint8."""
    origin = weights.maker
    for _ in range(_MAX_CHAIN):
        if origin and origin.op in _COMMUTING:
            origin = Value(weights.builder, origin.operands[0]).maker
    if weights.array is None or origin is None or origin.op != "DEQUANTIZE":
        return None
    source = origin.operands[0]
    given = source.quantization
    if source.dtype not in _BYTES or not given or given.scales.size not in (1, weights.shape[axis]):
        return None
    by_channel = (-1, *[1] * (weights.rank - 1 - axis))
    steps = np.rint(weights.array / given.scales.reshape(by_channel))
    # This fails if the scales belong to another axis of the same length.
    if not np.array_equal(steps * given.scales.reshape(by_channel), weights.array):
        return None
    unsigned = _shifted(given, source.dtype, DType.UINT8).zero_points
    for dtype, zero_points in ((DType.INT8, unsigned * 0), (DType.UINT8, unsigned)):
        stored = steps + zero_points.reshape(by_channel)
        if np.array_equal(stored, np.clip(stored, *dtype.limits)):
            scales = Quantization.of(given.scales, zero_points, axis)
            return Tensor.constant(source.name, stored.astype(dtype.numpy), scales)
    return None


def _weighted(node: Node, x: Value, dtype: DType, scales: Quantization) -> Value | None:
    data_at, weights_at, axis = _WEIGHTED[node.op]
    data = _stored(Value(x.builder, node.operands[data_at]))
    weights = _stored_weights(Value(x.builder, node.operands[weights_at]), axis)
    if data is None or weights is None:
        return None
    data = _converted(data, weights.dtype)
    inputs: list[Value | Tensor | None] = list(node.inputs)
    inputs[data_at], inputs[weights_at] = data, weights
    if len(node.operands) > max(data_at, weights_at) + 1:
        bias, units = node.operands[-1], np.float32(data.tensor.scale) * weights.scales
        if bias.value is None:
            return None
        steps = np.rint(bias.value.astype(np.float64) / units)
        if not (np.abs(steps) < INT32_MAX).all():
            return None
        inputs[-1] = Tensor.constant(bias.name, steps.astype(np.int32), Quantization.of(units))
    return _again(node, inputs, data, _shifted(scales, dtype, data.dtype))


def _on_stored_inputs(node: Node, x: Value, dtype: DType, scales: Quantization) -> Value | None:
    count = len(node.inputs) if node.op == "CONCATENATION" else _RESCALING.get(node.op, 1)
    found = [_stored(Value(x.builder, tensor)) for tensor in node.operands[:count]]
    data = [value for value in found if value]
    if len(data) < count:
        return None
    # LiteRT has the rest in int8 only.
    keeps_type = node.op in ("ADD", "SUB", "MUL", "MEAN", "CONCATENATION", *_AVERAGING)
    own = next((v.dtype for v in data if v.array is None and keeps_type), DType.INT8)
    wanted: Quantization | None = _shifted(scales, dtype, own)
    data = [_converted(v, own, wanted if node.op == "CONCATENATION" else None) for v in data]
    if node.op in _AVERAGING:
        wanted = data[0].tensor.quantization
    elif node.op in _PRESCRIBED:
        wanted = Quantization.of(*_PRESCRIBED[node.op])
        if scales.scales[0] < wanted.scales[0] / 2:
            return None
    return _again(node, [*data, *node.inputs[count:]], data[0], wanted)


def _computed(x: Value, dtype: DType, scales: Quantization, depth: int = 0) -> Value | None:
    """In either type of byte, and on a scale that is no coarser than it has to be."""
    node = x.maker
    if (stored := _stored(x)) or node is None or depth > _MAX_CHAIN:
        return stored
    if node.op in _COMMUTING:
        inner = _computed(Value(x.builder, node.operands[0]), dtype, scales, depth + 1)
        return inner and _commuted(node, inner)
    if node.op in _WEIGHTED:
        return _weighted(node, x, dtype, scales)
    if node.op in (*_RESCALING, *_AVERAGING, *_PRESCRIBED, "CONCATENATION"):
        return _on_stored_inputs(node, x, dtype, scales)
    return None


def computed(x: Value, dtype: DType, scales: Quantization) -> Value | None:
    """x quantized, by integer operators alone, if what it is made from allows that."""
    if dtype not in _BYTES:
        return None
    try:
        result = _computed(x, dtype, scales)
        if result is None:
            return None
        rescaled = _converted(result, result.dtype, _shifted(scales, dtype, result.dtype))
        return _converted(rescaled, dtype)
    except RoundelError:
        # The integer operator cannot take these scales, so the float one stays.
        return None
