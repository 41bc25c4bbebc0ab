"""Legalizes convolutions and dense layers whose weights or bias have an unsupported type."""

import numpy as np

from roundel.formats.runtimes import LITERT, Runtime
from roundel.formats.runtimes.litert import DENSIFIED_TYPES, unreadable_constants
from roundel.formats.runtimes.runtime import is_per_channel
from roundel.formats.runtimes.shared import misstates_bias_scale
from roundel.ir import DType, Quantization, Tensor
from roundel.ops import Operator
from roundel.ops.nn.weighted import Arithmetic, WeightedSum
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, require
from roundel.passes.legalization.registry import legalizes, retyped

_LAYERS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED"


def _with_operands(g: Editor, op: WeightedSum, swaps: dict[Tensor, Tensor]) -> Tensor:
    inputs = [tensor and swaps.get(tensor, tensor) for tensor in op.node.inputs]
    return retyped(g, op, inputs, op.outputs)[0]


def dequantized(g: Editor, tensor: Tensor) -> Tensor:
    """Returns the real values, computed at run time so that the file stays small."""
    if tensor.dtype is DType.INT16 and tensor.quantization and tensor.scales.size > 1:
        # LiteRT has per-channel scales only for bytes.
        values = g.constant(tensor, DType.INT16)
        require(not tensor.quantization.zero_points.any(), "there are zero points")
        quantized = Tensor.constant(g.fresh_name("steps"), values, Quantization.of(1))
        after = tensor.rank - 1 - tensor.quantization.axis % tensor.rank
        scales = tensor.scales.astype(np.float32).reshape(-1, *[1] * after)
        return g.add("MUL", g.add("DEQUANTIZE", quantized, dtype=DType.FLOAT32), scales)
    return g.add("DEQUANTIZE", tensor, dtype=DType.FLOAT32)


def _plain(g: Editor, tensor: Tensor) -> Tensor:
    # A layer quantizes its input to match GGML's blocks, so plain weights would not be equal.
    require(not tensor.block_type, "it holds GGML's blocks")
    if tensor.stored_sparsity and tensor.file_dtype in DENSIFIED_TYPES:
        return g.add("DENSIFY", tensor)
    assert tensor.value is not None
    return Tensor.constant(g.fresh_name("plain"), tensor.value, tensor.quantization)


@legalizes()
def plain_constants(op: Operator, g: Editor, runtime: Runtime) -> tuple[Tensor, ...]:
    """Sparse, 4-bit and bfloat16 constants that the kernel cannot read reach it as plain ones"""
    plain = {tensor: _plain(g, tensor) for tensor in unreadable_constants(op)}
    require(plain, "it reads its constants")
    return retyped(g, op, [t and plain.get(t, t) for t in op.node.inputs], op.outputs)


@legalizes("DEQUANTIZE")
def blockwise_constant(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """DEQUANTIZE(a blockwise constant) = a float constant"""
    (x,) = op.node.operands
    require(x.blocks, "it is not blockwise")
    return _plain(g, x)


@legalizes("DEQUANTIZE")
def per_channel_int16(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """DEQUANTIZE(x) = DEQUANTIZE(x at the scale 1) * the scales"""
    (x,) = op.node.operands
    require(x.dtype is DType.INT16 and is_per_channel(x), "it has one scale")
    return dequantized(g, x)


@legalizes(_LAYERS)
def float_bias(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """A float16 bias becomes float32"""
    bias = op.operands[2]
    require(bias and bias.dtype is DType.FLOAT16, "the bias is not float16")
    assert bias is not None
    if bias.value is None:
        return _with_operands(g, op, {bias: dequantized(g, bias)})
    return _with_operands(
        g, op, {bias: Tensor.constant(g.fresh_name("bias"), bias.value.astype(np.float32))}
    )


@legalizes(_LAYERS)
def bias_scale(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """A bias states the scale that it is used at, which is the input's times the weights'"""
    x, weights, bias = op.operands
    require(misstates_bias_scale(op), "its scale is right")
    assert bias is not None
    scale = Quantization.of(x.scale * weights.scale)
    return _with_operands(
        g, op, {bias: Tensor.constant(g.fresh_name("bias"), g.constant(bias, None), scale)}
    )


@legalizes(_LAYERS)
def byte_weights(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """Weights of four bits, and int8 weights that are labelled uint8, become plain bytes"""
    x, weights, bias = op.operands
    require(bias or not op.name.endswith("CONV_2D"), "a bias may be all that it lacks")
    require(runtime is LITERT or x.dtype is DType.INT8, "bytes would not help")
    is_mislabelled = op.arithmetic is Arithmetic.HYBRID and weights.dtype is DType.UINT8
    is_packed = weights.file_dtype in (DType.INT4, DType.UINT4)
    require(weights.value is not None and (is_mislabelled or is_packed), "the weights are plain")
    assert weights.value is not None
    values = weights.value.view(np.int8) if is_mislabelled else weights.value
    plain = Tensor.constant(g.fresh_name("weights"), values, weights.quantization)
    return _with_operands(g, op, {weights: plain})


@legalizes(_LAYERS, exact=False)
def dequantized_weights(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """A float layer reads its float16, int16 or uint8 weights through a DEQUANTIZE"""
    weights = op.operands[1]
    require(op.arithmetic is Arithmetic.FLOAT and weights.dtype is not DType.FLOAT32, "no need")
    require(not op.has_shuffled_weights, "the weights are shuffled")
    return _with_operands(g, op, {weights: dequantized(g, weights)})


@legalizes("DEPTHWISE_CONV_2D")
def channel_scales(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """A hybrid depthwise layer repeats its one scale for each channel"""
    weights = op.operands[1]
    require(
        op.arithmetic is Arithmetic.HYBRID and op.quantizes_asymmetrically, "it is no such layer"
    )
    require(weights.scales.size == 1 and op.channels != 1, "it has a scale for each channel")
    scales = Quantization.of(np.repeat(weights.scales, weights.static_shape[3]), axis=3)
    repeated = Tensor.constant(g.fresh_name("weights"), g.constant(weights, DType.INT8), scales)
    return _with_operands(g, op, {weights: repeated})


@legalizes("CONV_2D TRANSPOSE_CONV", exact=False)
def rounded_input(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """A hybrid layer with one scale = the float layer on its input rounded to 127 steps each way"""
    x, weights, bias = op.operands
    require(op.arithmetic is Arithmetic.HYBRID and not op.quantizes_asymmetrically, "no need")
    require(bias or op.name == "TRANSPOSE_CONV", "a bias may be all that it lacks")
    max_abs = g.add("REDUCE_MAX", g.add("ABS", x), int32([1, 2, 3]), keep_dims=True)
    max_abs = g.add("MAXIMUM", max_abs, np.array(1e-30, np.float32))
    qmax = np.array(127, np.float32)
    quantized = g.add("MUL", x, g.add("DIV", qmax, max_abs))
    # ROUND would take ties to even, and the layer takes them away from zero.
    rounded = g.add("FLOOR", g.add("ADD", g.add("ABS", quantized), np.array(0.5, np.float32)))
    step = g.add("MUL", g.add("SIGN", quantized), g.add("DIV", max_abs, qmax))
    require(weights.dtype is DType.INT8 and not weights.zero_point, "the weights are not symmetric")
    return _with_operands(g, op, {x: g.add("MUL", rounded, step), weights: dequantized(g, weights)})


@legalizes("DEPTHWISE_CONV_2D", exact=False)
def wide_bias(op: WeightedSum, g: Editor, runtime: Runtime) -> Tensor:
    """An int16 depthwise layer takes its bias in 64 bits"""
    x, _, bias = op.operands
    require(x.dtype is DType.INT16 and bias, "it is no int16 layer with a bias")
    assert bias is not None
    wide = g.constant(bias, DType.INT32).astype(np.int64)
    return _with_operands(
        g, op, {bias: Tensor.constant(g.fresh_name("bias"), wide, bias.quantization)}
    )
