"""Lowers float convolutions and fully connected layers to float16 arithmetic, on request.

These are the usual GEMM and depthwise kernels, with twice the lanes. A tensor that only such layers
touch is stored in float16, and any other is converted as a layer stages it.
"""

from dataclasses import replace

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import is_static
from roundel.kernels.conv.depthwise import depthwise
from roundel.kernels.conv.winograd import choose_transforms
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.matmul import matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel
from roundel.kernels.layout import Layout
from roundel.kernels.lowering.nn.convolution import (
    conv_operands,
    fully_connected_operands,
    window_of,
)
from roundel.kernels.lowering.registry import RULES, LoweringContext, lowering_candidate
from roundel.kernels.view import Border, View
from roundel.lang.targets import Target
from roundel.lang.targets.arm import is_neon
from roundel.ops.core.checks import known
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.weighted import Arithmetic

_Layer = Conv2D | DepthwiseConv2D | FullyConnected
_LARGEST = float(np.finfo(np.float16).max)
#: If a layer's largest weight is less, its typical ones are subnormal in float16, and lose bits.
_LEAST_PEAK_WEIGHT = 2.0**-10


def computes_in_float16(op: _Layer, target: Target) -> bool:
    """Checks that a layer's constants suit float16, and that no float32 method is faster."""
    if not target.options.float16 or op.arithmetic is not Arithmetic.FLOAT:
        return False
    constants = op.node.operands[1:]
    if not all(t.is_constant and t.dtype in (DType.FLOAT32, DType.FLOAT16) for t in constants):
        return False
    if isinstance(op, DepthwiseConv2D) and (op.x.shape[3] == 1 or op.x.shape[3] != op.channels):
        return False
    if isinstance(op, Conv2D) and is_static(op.x.shape[3:]) and choose_transforms(op, target):
        return False
    peaks = [float(np.abs(known(tensor)).max(initial=0)) for tensor in constants]
    return peaks[0] >= _LEAST_PEAK_WEIGHT and all(peak <= _LARGEST for peak in peaks)


def _stored_half(op: _Layer, target: Target, fused: Border) -> Layout | None:
    if not computes_in_float16(op, target):
        return None
    return RULES[op.name].input_layout(op, target, fused)._replace(stored_half=True)


def _in_float16(operands: GemmOperands) -> GemmOperands:
    bias = operands.bias and View.half_constant(operands.bias)
    return replace(operands, bias=bias, in_float16=True)


# No other candidate can read or write float16, so this one comes before them all.
@lowering_candidate(
    Conv2D, DepthwiseConv2D, FullyConnected, priority=1000, isa=is_neon, input_layout=_stored_half
)
def float16_layer(op: _Layer, context: LoweringContext) -> list[Kernel] | None:
    if not computes_in_float16(op, context.target):
        return None
    if isinstance(op, FullyConnected):
        layer = fully_connected_operands(op, context)
        return matmul(context.target, layer.x, _in_float16(layer.gemm), layer.epilogue)
    layer = conv_operands(op, context)
    arguments = window_of(op, context, layer.x), _in_float16(layer.gemm), layer.epilogue
    if isinstance(op, DepthwiseConv2D):
        return [depthwise(context.target, *arguments)]
    return conv_gemm(context.target, *arguments)
