"""Fuses QDQ patterns: DequantizeLinear, an operator, QuantizeLinear become an integer operator.

The converters have already emitted the operator in float32. Working back from the QuantizeLinear,
this module emits the nodes again on quantized values. Dead-code elimination drops the float ones.
"""

import numpy as np

from roundel.errors import RoundelError
from roundel.formats.onnx.channel_affine import ChannelAffine, find_channel_affine
from roundel.formats.onnx.quantized_values import (
    BYTES,
    emit,
    reemit,
    requantize,
    same_scales,
    shift_zero_point,
    skip_sign_change,
)
from roundel.formats.onnx.values import producer_of
from roundel.ir import Array, DType, Node, Quantization, Tensor
from roundel.ir.dims import divide_exactly
from roundel.ops.core.checks import known
from roundel.ops.core.value import Value
from roundel.ops.nn.resize import WEIGHT_BITS
from roundel.ops.numerics.fixed_point import INT32_MAX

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
#: What the importer puts between a pad and the pool that it belongs to.
_REORDERING = {"RESHAPE", "EXPAND_DIMS", "TRANSPOSE", "STRIDED_SLICE"}
#: Commuting operators that bring in a number of their own, which the input's scale may not hold.
_WITH_CONSTANT = {"PADV2", "RELU6"}
#: In LiteRT these keep their input's scale.
_AVERAGING = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
#: The scale and int8 zero point that LiteRT prescribes for an output.
_FIXED_SCALES = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
#: The same for an int16 output.
_FIXED_SCALES_INT16 = {"SOFTMAX": (2**-16, -(2**15)), "LOGISTIC": (2**-15, 0), "TANH": (2**-15, 0)}
# A refinement is the ratio of an operator's own scale to the finer one that its output needs.
#: Rounding on a scale that is coarser than the output's by up to this loses less than a step.
_MAX_BYTE_REFINEMENT = 1.8
#: A byte less its zero point fits int16 on a scale that is this many times finer.
_INT16_GAIN = 128
#: LiteRT's int16 lookup tables err by a few steps, so they serve scales up to this much finer.
_MAX_LUT_REFINEMENT = 16
#: XNNPACK, which LiteRT uses by default, adds wrongly if the output's scale is this much finer.
_MAX_SUM_REFINEMENT = 256
#: LiteRT sums a pool's int16 window in 32 bits, which hold this many values.
_MAX_INT16_WINDOW = 2**16
#: The positions of the data and the weights, and the weights' channel axis. The bias comes last.
_WEIGHTED = {
    "CONV_2D": (0, 1, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 3),
    "FULLY_CONNECTED": (0, 1, 0),
    "TRANSPOSE_CONV": (2, 1, 0),
}
#: One ONNX operator, with a few that only move data around it, comes to fewer nodes.
_MAX_CHAIN = 24


def _quantize_array(real: Array, dtype: DType, scales: Quantization) -> Array:
    quantized = np.clip(np.rint(real / scales.scales[0]) + scales.zero_points[0], *dtype.limits)
    return np.asarray(quantized, dtype.numpy)


def _apply_to_quantized(node: Node, x: Value) -> Value | None:
    others, scales = list(node.inputs[1:]), x.tensor.quantization
    if node.op == "PADV2":
        if (fill_value := node.operands[2].value) is None or scales is None:
            return None
        others[1] = Tensor.constant(
            node.operands[2].name, _quantize_array(fill_value, x.dtype, scales), scales
        )
    return reemit(node, [x, *others], x, scales)


def _keeps_constant(node: Node, x: Value, *, before_maximum: bool) -> bool:
    """Checks that the operator's own constant, if it has one, is exact on the scale of x."""
    if node.op not in _WITH_CONSTANT:
        return True
    constant = np.float32(6) if node.op == "RELU6" else node.operands[2].value
    if constant is None:
        return False
    quantized = constant.item() / x.tensor.scale + x.tensor.zero_point
    least, greatest = x.dtype.limits
    # A bound above every value, or padding that loses to every value, has no effect.
    has_no_effect = (
        quantized >= greatest if node.op == "RELU6" else before_maximum and quantized == -np.inf
    )
    return has_no_effect or (
        least <= quantized <= greatest and abs(quantized - round(quantized)) < 1e-4
    )


def _quantized_source(x: Value, depth: int = 0, *, before_maximum: bool = False) -> Value | None:
    """Returns the 8-bit tensor that x was dequantized from, with any data movement since replayed.

    It stands for exactly the numbers in x, but for the padding of a max pool.
    """
    node = producer_of(x)
    if node is None or depth > _MAX_CHAIN:
        return None
    source = Value(x.builder, node.operands[0])
    if node.op == "DEQUANTIZE":
        is_usable = source.dtype in BYTES and source.tensor.scales.size == 1
        return skip_sign_change(source) if is_usable else None
    if node.op in ("CONCATENATION", "MAXIMUM"):
        return _joined_sources(node, x, depth)
    if node.op not in _COMMUTING:
        return None
    is_maximum = node.op == "MAX_POOL_2D" or (before_maximum and node.op in _REORDERING)
    stored = _quantized_source(source, depth + 1, before_maximum=is_maximum)
    if stored and _keeps_constant(node, stored, before_maximum=before_maximum):
        return _apply_to_quantized(node, stored)
    return None


def _joined_sources(node: Node, x: Value, depth: int) -> Value | None:
    """Replays a concatenation or maximum of the parts of one tensor, as in a 3-D window."""

    def replayed() -> Value:
        parts: list[Value] = []
        for tensor in node.operands:
            is_maximum = node.op == "MAXIMUM"
            part = _quantized_source(x.coerce(tensor), depth + 1, before_maximum=is_maximum)
            if part is None or (parts and not _is_like(part, parts[0])):
                return x
            parts.append(part)
        return reemit(node, parts, parts[0], parts[0].tensor.quantization)

    # The parts share their sources, which would otherwise be replayed exponentially often.
    result = x.builder.cached((node, "quantized"), replayed)
    return None if result.tensor is x.tensor else result


def _is_like(a: Value, b: Value) -> bool:
    return a.dtype is b.dtype and same_scales(a.tensor.quantization, b.tensor.quantization)


def _averaged_source(x: Value, depth: int = 0) -> Value | None:
    """Returns x in int16 if it averages dequantized bytes, with any data movement since replayed.

    PyTorch puts no fake quantizer after an average pool, so the next layer needs the fractions.
    """
    node = producer_of(x)
    if node is None or depth > _MAX_CHAIN:
        return None
    source = Value(x.builder, node.operands[0])
    if node.op in _REORDERING or node.op == "SQUEEZE":
        wide = _averaged_source(source, depth + 1)
    elif node.op == "MEAN" or (node.op == "AVERAGE_POOL_2D" and _window(node) <= _MAX_INT16_WINDOW):
        wide = (stored := _quantized_source(source)) and _widen_to_int16(stored)
    else:
        return None
    return wide and _apply_to_quantized(node, wide)


def _window(pool: Node) -> int:
    assert pool.options is not None
    return int(pool.options.fields["filter_height"] * pool.options.fields["filter_width"])


def _quantized_weights(weights: Value, axis: int) -> Tensor | None:
    """Returns constant weights as symmetric int8 if they fit, and otherwise as uint8."""
    origin = producer_of(weights)
    for _ in range(_MAX_CHAIN):
        if origin and origin.op in _COMMUTING:
            origin = producer_of(Value(weights.builder, origin.operands[0]))
    if weights.array is None or origin is None or origin.op != "DEQUANTIZE":
        return None
    source = origin.operands[0]
    given = source.quantization
    if source.dtype not in BYTES or not given or given.scales.size not in (1, weights.shape[axis]):
        return None
    by_channel = (-1, *[1] * (weights.rank - 1 - axis))
    quantized = np.rint(weights.array / given.scales.reshape(by_channel))
    # This fails if the scales belong to another axis of the same length.
    if not np.array_equal(quantized * given.scales.reshape(by_channel), weights.array):
        return None
    unsigned = shift_zero_point(given, source.dtype, DType.UINT8).zero_points
    for dtype, zero_points in ((DType.INT8, np.zeros_like(unsigned)), (DType.UINT8, unsigned)):
        stored = quantized + zero_points.reshape(by_channel)
        if np.array_equal(stored, np.clip(stored, *dtype.limits)):
            scales = Quantization.of(given.scales, zero_points, axis)
            return Tensor.constant(source.name, stored.astype(dtype.numpy), scales)
    return None


def _with_gains(weights: Tensor, gains: Array, axis: int) -> Tensor | None:
    """Multiplies each channel's weights by a gain, through its scale and its sign."""
    if (gains == 1).all():
        return weights
    scales = (weights.scales * np.abs(gains)).astype(np.float32)
    signs = np.sign(gains).astype(np.int16).reshape(-1, *[1] * (weights.rank - 1 - axis))
    stored = known(weights) * signs
    is_usable = (np.isfinite(scales) & (scales > 0)).all() and stored.max() <= DType.INT8.limits[1]
    if weights.dtype is not DType.INT8 or not is_usable:
        return None
    return Tensor.constant(weights.name, stored.astype(np.int8), Quantization.of(scales, 0, axis))


def _integer_layer(
    found: ChannelAffine, x: Value, dtype: DType, scales: Quantization
) -> Value | None:
    node = found.layer
    data_at, weights_at, axis = _WEIGHTED[node.op]
    real = Value(x.builder, node.operands[data_at])
    data = _quantized_source(real) or _averaged_source(real)
    weights = _quantized_weights(Value(x.builder, node.operands[weights_at]), axis)
    weights = weights and _with_gains(weights, found.gains, axis)
    if data is None or weights is None:
        return None
    is_wide = data.dtype is DType.INT16
    data = data if is_wide else requantize(data, weights.dtype)
    inputs: list[Value | Tensor | None] = list(node.operands[: max(data_at, weights_at) + 1])
    given = node.operands[len(inputs) :]
    inputs[data_at], inputs[weights_at] = data, weights
    if given or found.offsets.any():
        bias = given[0].value if given else np.zeros(weights.static_shape[axis])
        if bias is None:
            return None
        bias_scales = np.float32(data.tensor.scale) * weights.scales
        quantized = np.rint((bias * found.gains + found.offsets) / bias_scales)
        if not (np.abs(quantized) < INT32_MAX * (_INT16_GAIN if is_wide else 1)).all():
            return None
        name = given[0].name if given else x.builder.fresh_name("bias")
        stored = quantized.astype(np.int64 if is_wide else np.int32)
        inputs.append(Tensor.constant(name, stored, Quantization.of(bias_scales)))
    else:
        inputs += node.inputs[len(inputs) :]
    if is_wide:
        fine = reemit(node, inputs, data, Quantization.of(scales.scales / _INT16_GAIN))
        result = emit(fine, "QUANTIZE", DType.INT8, shift_zero_point(scales, dtype, DType.INT8))
    else:
        result = reemit(node, inputs, data, shift_zero_point(scales, dtype, data.dtype))
    for move in found.moves:
        result = reemit(move, [result, *move.inputs[1:]], result, result.tensor.quantization)
    return result


def _on_quantized_inputs(node: Node, x: Value, dtype: DType, scales: Quantization) -> Value | None:
    count = len(node.inputs) if node.op == "CONCATENATION" else _RESCALING.get(node.op, 1)
    found = [_quantized_source(Value(x.builder, tensor)) for tensor in node.operands[:count]]
    data = [value for value in found if value]
    if len(data) < count:
        return None
    # LiteRT has the rest in int8 only.
    keeps_type = node.op in ("ADD", "SUB", "MUL", "MEAN", "CONCATENATION", *_AVERAGING)
    byte_type = next((v.dtype for v in data if v.array is None and keeps_type), DType.INT8)
    wanted = shift_zero_point(scales, dtype, byte_type)
    data = [requantize(v, byte_type, wanted if node.op == "CONCATENATION" else None) for v in data]
    refinement = max(v.tensor.scale for v in data) / float(scales.scales[0])
    if node.op in ("ADD", "SUB") and refinement >= _MAX_SUM_REFINEMENT:
        return None
    if node.op in _AVERAGING:
        return _integer_average(node, data[0], shift_zero_point(scales, dtype, DType.INT8))
    if node.op in _FIXED_SCALES:
        return _on_fixed_scale(node, data[0], wanted)
    return reemit(node, [*data, *node.inputs[count:]], data[0], wanted)


def _integer_select(node: Node, x: Value, dtype: DType, scales: Quantization) -> Value | None:
    condition, *sides = node.operands
    found = filter(None, (_quantized_source(x.coerce(side)) for side in sides))
    data = [requantize(side, dtype, scales) for side in found]
    return reemit(node, [condition, *data], data[0], scales) if len(data) == 2 else None


def _widen_to_int16(x: Value) -> Value:
    """Converts x to int16, with seven bits of fraction for what is computed from it."""
    finer = Quantization.of(x.tensor.scale / _INT16_GAIN)
    return emit(requantize(x, DType.INT8), "QUANTIZE", DType.INT16, finer)


def _has_exact_positions(resize: Node) -> bool:
    """Whether ten bits of fraction, which LiteRT has for int8 and int16, hold every position.

    Otherwise their error grows along the image, to many steps at an edge in the picture.
    """
    assert resize.options is not None
    options = resize.options.fields
    unit = 2**WEIGHT_BITS // (2 if options.get("half_pixel_centers") else 1)
    ends = 1 if options.get("align_corners") else 0
    dims = zip(resize.operands[0].shape[1:3], resize.outputs[0].shape[1:3], strict=True)
    return all(
        (ends and new == 1) or divide_exactly((old - ends) * unit, new - ends) is not None
        for old, new in dims
    )


def _integer_average(node: Node, x: Value, scales: Quantization) -> Value | None:
    """Adds an integer pool or resize that is accurate to one step of the int8 `scales`."""
    refinement = x.tensor.scale / float(scales.scales[0])
    in_bytes = refinement <= _MAX_BYTE_REFINEMENT
    if node.op == "RESIZE_BILINEAR":
        is_usable = (in_bytes and x.dtype is DType.UINT8) or _has_exact_positions(node)
    else:
        is_usable = in_bytes or _window(node) <= _MAX_INT16_WINDOW
    if not is_usable or refinement > _INT16_GAIN:
        return None
    x = x if in_bytes else _widen_to_int16(x)
    result = reemit(node, [x, *node.inputs[1:]], x, x.tensor.quantization)
    return result if in_bytes else emit(result, "QUANTIZE", DType.INT8, scales)


def _on_fixed_scale(node: Node, x: Value, scales: Quantization) -> Value | None:
    """Adds an int8 softmax, logistic or tanh, through int16 if `scales` are finer than LiteRT's."""
    fixed = Quantization.of(*_FIXED_SCALES[node.op])
    refinement = fixed.scales[0] / scales.scales[0]
    # The prescribed scales stop a step short of 1, which finer ones that reach there would show.
    greatest = (DType.INT8.limits[1] - scales.zero_points[0]) * scales.scales[0]
    reaches_one = greatest > 1 - fixed.scales[0]
    if refinement <= (1 if reaches_one else _MAX_BYTE_REFINEMENT):
        return reemit(node, [x], x, fixed)
    if refinement > _MAX_LUT_REFINEMENT:
        return None
    source = x if node.op == "SOFTMAX" else _widen_to_int16(x)
    fine = Quantization.of(*_FIXED_SCALES_INT16[node.op])
    return emit(reemit(node, [source], source, fine, DType.INT16), "QUANTIZE", DType.INT8, scales)


def _fuse(x: Value, dtype: DType, scales: Quantization, depth: int = 0) -> Value | None:
    """Computes x in either 8-bit type, on a scale that is no coarser than it has to be."""
    node = producer_of(x)
    if (stored := _quantized_source(x)) or node is None or depth > _MAX_CHAIN:
        return stored
    if node.op in _COMMUTING:
        inner = _fuse(Value(x.builder, node.operands[0]), dtype, scales, depth + 1)
        if inner and node.op in _WITH_CONSTANT:
            # The constant is rounded and clipped only once, on the scale of the result.
            inner = requantize(inner, inner.dtype, shift_zero_point(scales, dtype, inner.dtype))
        return inner and _apply_to_quantized(node, inner)
    if found := find_channel_affine(x, _WEIGHTED, _MAX_CHAIN):
        return _integer_layer(found, x, dtype, scales)
    if node.op == "SELECT_V2":
        return _integer_select(node, x, dtype, scales)
    if node.op in (*_RESCALING, *_AVERAGING, *_FIXED_SCALES, "CONCATENATION"):
        return _on_quantized_inputs(node, x, dtype, scales)
    return None


def fuse_qdq(x: Value, dtype: DType, scales: Quantization) -> Value | None:
    """Returns x quantized by integer operators alone, or None if its producers rule that out."""
    if dtype not in BYTES:
        return None
    try:
        result = _fuse(x, dtype, scales)
        if result is None:
            return None
        rescaled = requantize(result, result.dtype, shift_zero_point(scales, dtype, result.dtype))
        return requantize(rescaled, dtype)
    except RoundelError:
        # The integer operator cannot take these scales, so the float one stays.
        return None
