"""Fuses the REDUCE_MIN and REDUCE_MAX of a whole tensor, as dynamic quantization has them."""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import DType
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.reductions.extremes import extremes
from roundel.ops import Operator
from roundel.ops.math.reduction import ReduceMax, ReduceMin, Reduction


class ValueRange(FusedOp):
    """Finds a tensor's minimum and maximum in one pass."""

    name = "REDUCE_MIN_MAX"

    def __init__(self, least: ReduceMin, greatest: ReduceMax) -> None:
        self.x, self.initial = least.x, (least.limits[1], greatest.limits[0])
        super().__init__(least, [greatest], [least.x], (least.output, greatest.output))

    @classmethod
    def fuse_at(cls, least: Operator, dataflow: OperatorGraph) -> None:
        if not (isinstance(least, ReduceMin) and _takes_all_floats(least)):
            return
        for other in filter(dataflow.is_available, dataflow.consumers(least.x)):
            if isinstance(other, ReduceMax) and _takes_all_floats(other):
                first = min(least, other, key=dataflow.positions.__getitem__)
                dataflow.replace([least, other], first, cls(least, other))
                return


def _takes_all_floats(op: Reduction) -> bool:
    is_whole = op.axes.is_constant and len(op.reduced_axes) == op.x.rank
    return is_whole and op.x.dtype is DType.FLOAT32 and 0 not in op.x.shape


@lowers(ValueRange)
def value_range(op: ValueRange, context: LoweringContext) -> list[Kernel]:
    least, greatest = (context.view(tensor).reshaped([1]) for tensor in op.outputs)
    return extremes(context.view(op.x).reshaped([op.x.size]), least, greatest, op.initial)
