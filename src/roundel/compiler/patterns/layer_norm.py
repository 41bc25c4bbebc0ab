"""Fuses a float layer norm's MEAN, SUB and RMS_NORM into one kernel that reads each row once."""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.compiler.patterns.token_inputs import mean_subtraction
from roundel.ir import DType
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import add, multiply, rsqrt, square, subtract
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.map import Map
from roundel.kernels.rowwise.means import RowMeans
from roundel.kernels.rowwise.passes import RowPasses
from roundel.kernels.view import View, require_static
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.normalization import RmsNorm
from roundel.passes.engine.matcher import activation_of

#: Shorter rows are reduced faster side by side, and longer ones more accurately in chunks.
_WIDTHS = range(32, 8193)


class LayerNorm(FusedOp):
    """A layer norm, whose inputs are the rows before their mean is subtracted, and gamma."""

    name = "LAYER_NORM"
    anchor: RmsNorm

    @classmethod
    def fuse_at(cls, norm: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(norm, RmsNorm) or not (parts := mean_subtraction(norm.x, dataflow)):
            return
        mean, sub = parts
        x, width = mean.node.operands[0], norm.x.shape[-1]
        if (
            isinstance(width, int)
            and width in _WIDTHS
            and norm.gamma.dtype is norm.output.dtype is DType.FLOAT32
            and activation_of(sub) is Activation.NONE
            and not x.is_variable
        ):
            dataflow.fuse(cls(norm, parts, [x, norm.gamma], norm.outputs))


@lowers(LayerNorm, layouts=Layouts.UNSIGNED, fuses_epilogue=always)
def layer_norm(op: LayerNorm, context: LoweringContext) -> list[Kernel]:
    x, gamma = map(context.view, op.node.operands)
    *leading, width = x.shape
    matrix = product(leading), require_static(width)
    mean, factor = (View.scratch(DType.FLOAT32, (matrix[0], 1)) for _ in range(2))
    means, factors = (column.reshaped([*leading, 1]) for column in (mean, factor))
    normal = multiply(subtract(x, means), factors)
    result = context.epilogue(multiply(normal, gamma.reshaped([product(gamma.shape)])))
    rows, inverse = x.reshaped(matrix), rsqrt(add(RESULT, op.anchor.epsilon))
    passes = [
        RowMeans.of(rows, matrix[1], Epilogue(mean)),
        RowMeans.of(square(subtract(rows, mean)), matrix[1], Epilogue(factor, inverse)),
        Map(result.changed(lambda view: view.reshaped(matrix))),
    ]
    return [RowPasses.of(context.target, passes, [mean, factor], width)]
