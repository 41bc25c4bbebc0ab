"""Adds a zero bias to convolutions, since Circle lets them go without one and LiteRT does not."""

import numpy as np

from roundel.ir import DType, Quantization, Tensor
from roundel.ir.dims import is_static
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.weighted import Arithmetic
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import FOR_LITERT, rule


@rule(FOR_LITERT, Convolution, any_shape=True)
def zero_bias(op: Convolution, g: Editor) -> Tensor:
    """CONV_2D(x, w) = CONV_2D(x, w, 0), and likewise DEPTHWISE_CONV_2D"""
    require(op.bias is None, "it has a bias")
    require(op.weights.rank == 4 and is_static(op.weights.shape), "the filter's shape is unknown")
    channels = op.weights.static_shape[op.channel_axis]
    if op.x.dtype is DType.FLOAT32:
        return g.rebuilt(op, op.x, op.weights, np.zeros(channels, np.float32))[0]
    require(op.x.is_quantized and op.weights.is_quantized, "an operand has no scale")
    scales = Quantization.of(op.x.scale * op.weights.scales)
    zeros = np.zeros(channels, np.int64 if op.arithmetic is Arithmetic.WIDE else np.int32)
    bias = Tensor.constant(g.fresh_name("bias"), zeros, scales)
    return g.rebuilt(op, op.x, op.weights, bias)[0]
