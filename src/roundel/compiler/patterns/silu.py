"""Fuses x * LOGISTIC(x) into one operator. That reads x once, and so can join an epilogue."""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import DType
from roundel.kernels.arithmetic import fitted_activations
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.math.elementwise import plain_result
from roundel.kernels.lowering.registry import expresses
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul
from roundel.ops.nn.activations import Logistic


class Silu(FusedOp):
    name = "SILU"
    anchor: Mul

    @classmethod
    def fuse_at(cls, sigmoid: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(sigmoid, Logistic) or sigmoid.x.dtype is not DType.FLOAT32:
            return
        product = dataflow.sole_consumer(sigmoid.output)
        if isinstance(product, Mul) and sigmoid.x in product.inputs and not sigmoid.x.is_variable:
            dataflow.fuse(cls(product, [sigmoid], [sigmoid.x], product.outputs))


@expresses(Silu)
def silu(op: Silu, x: Expression) -> Expression:
    return plain_result(op.anchor, fitted_activations.silu(x))
