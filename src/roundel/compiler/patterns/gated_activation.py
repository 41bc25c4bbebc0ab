"""Fuses an activation that is written as x * gate(x), such as SiLU, Mish or hard swish.

As one operator it reads x once, and so can join the epilogue of the layer that produces x.
"""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic.fitted_activations import times_sigmoid
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.math.elementwise import plain_result
from roundel.kernels.lowering.registry import EXPRESSIONS, expresses, has_expression
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul
from roundel.ops.nn.activations import Logistic

_MAX_GATE_OPERATORS = 8


class GatedActivation(FusedOp):
    """x * gate(x) as one elementwise operator.

    Its inputs are x and then the gate's constants. Its parts are listed from the product back to x.
    """

    name = "GATED_ACTIVATION"
    anchor: Mul

    @classmethod
    def fuse_ending_at(cls, product: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(product, Mul) or product.output.dtype is not DType.FLOAT32:
            return
        a, b = product.node.operands
        for x, gated in ((a, b), (b, a)):
            if not x.is_variable and (gate := _chain(x, gated, dataflow)):
                constants = (t for op in gate for t in op.node.operands if t.is_constant)
                dataflow.fuse(cls(product, gate, [x, *constants], product.outputs))
                return


def _chain(first: Tensor, last: Tensor, dataflow: OperatorGraph) -> list[Operator]:
    """Returns the elementwise operators that lead from one tensor to another, the last first."""
    chain: list[Operator] = []
    while last is not first:
        op = dataflow.producer(last)
        if not (op and dataflow.has_one_use(last) and _is_float_map(op)):
            return []
        varying = [tensor for tensor in op.node.operands if not tensor.is_constant]
        if len(varying) != 1 or varying[0].shape != last.shape or len(chain) == _MAX_GATE_OPERATORS:
            return []
        chain.append(op)
        (last,) = varying
    return chain


def _is_float_map(op: Operator) -> bool:
    is_float = all(tensor.dtype is DType.FLOAT32 for tensor in (*op.node.operands, *op.outputs))
    return is_float and has_expression(op)


@expresses(GatedActivation)
def gated_activation(op: GatedActivation, *operands: Expression) -> Expression:
    known = dict(zip(op.node.operands, operands, strict=True))
    for part in reversed(op.parts):
        arguments = (known[tensor] for tensor in part.node.operands)
        known[part.output] = EXPRESSIONS[part.name].express(part, *arguments)
    if isinstance(sigmoid := op.parts[1], Logistic):
        return plain_result(op.anchor, times_sigmoid(operands[0], known[sigmoid.x]))
    return known[op.output]
