"""Lowers fully connected layers whose weights are in blocks: GGML's, or blockwise ones."""

from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.low_bit.blockwise_matmul import dequantizing_matmul
from roundel.kernels.low_bit.ggml_matmul import ggml_matmul
from roundel.kernels.lowering.nn.convolution import input_rows
from roundel.kernels.lowering.nn.layer_operands import plain_bias
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.view import View
from roundel.ops.nn.matmul import FullyConnected


def _operands(
    op: FullyConnected, context: LoweringContext
) -> tuple[View, View | None, list[Kernel]]:
    """Returns the input's rows, the float32 bias, and the kernels that must run first."""
    setup: list[Kernel] = []
    bias = plain_bias(op.bias, context, setup).reshaped([op.channels]) if op.bias else None
    return input_rows(op, context), bias, setup


def _matrix_epilogue(
    op: FullyConnected, context: LoweringContext, rows: View, result: Expression
) -> Epilogue:
    """Returns the activation and any fused operators, with their views as [row, channel]."""
    epilogue = context.epilogue(clamp(result, *op.bounds))
    return epilogue.changed(lambda view: view.reshaped([rows.shape[0], op.channels]))


# The default rule cannot read blocks, so this candidate never declines.
@lowering_candidate(FullyConnected, priority=50, when=lambda op: op.has_blocks)
def ggml_fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    rows, bias, setup = _operands(op, context)
    epilogue = _matrix_epilogue(op, context, rows, add(RESULT, bias) if bias else RESULT)
    return [*setup, *ggml_matmul(context.target.isa, rows, op.weights, epilogue)]


def _is_dequantized(op: FullyConnected) -> bool:
    return op.weights.blocks is not None and not (op.has_blocks or op.has_shuffled_weights)


@lowering_candidate(FullyConnected, priority=50, when=_is_dequantized)
def dequantizing_fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel]:
    rows, bias, setup = _operands(op, context)
    epilogue = _matrix_epilogue(op, context, rows, RESULT)
    return [*setup, dequantizing_matmul(context.target, rows, op.weights, bias, epilogue)]
