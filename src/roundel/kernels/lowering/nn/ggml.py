"""Lowers fully connected layers whose weights are in blocks: GGML's, or blockwise ones."""

from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.expression import RESULT
from roundel.kernels.kernel import Kernel
from roundel.kernels.low_bit.blockwise_matmul import dequantizing_matmul
from roundel.kernels.low_bit.ggml_matmul import ggml_matmul
from roundel.kernels.lowering.nn.convolution import input_rows
from roundel.kernels.lowering.nn.layer_operands import plain_bias
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.ops.nn.matmul import FullyConnected


# The default rule cannot read blocks, so this candidate never declines.
@lowering_candidate(FullyConnected, priority=50, when=lambda op: op.has_blocks)
def ggml_fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    rows = input_rows(op, context)
    setup: list[Kernel] = []
    bias = plain_bias(op.bias, context, setup).reshaped([op.channels]) if op.bias else None
    epilogue = context.epilogue(clamp(add(RESULT, bias) if bias else RESULT, *op.bounds))
    flat = epilogue.changed(lambda view: view.reshaped([rows.shape[0], op.channels]))
    return [*setup, *ggml_matmul(context.target.isa, rows, op.weights, flat)]


def _is_dequantized(op: FullyConnected) -> bool:
    return op.weights.blocks is not None and not (op.has_blocks or op.has_shuffled_weights)


@lowering_candidate(FullyConnected, priority=50, when=_is_dequantized)
def dequantizing_fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    rows = input_rows(op, context)
    setup: list[Kernel] = []
    bias = plain_bias(op.bias, context, setup).reshaped([op.channels]) if op.bias else None
    epilogue = context.epilogue(clamp(RESULT, *op.bounds))
    flat = epilogue.changed(lambda view: view.reshaped([rows.shape[0], op.channels]))
    return [*setup, dequantizing_matmul(context.target, rows, op.weights, bias, flat)]
