"""Merges transposes with reshapes between them into one strided copy, as in a patch unfolding."""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph, as_rearrangement
from roundel.ir.dims import size_hint
from roundel.kernels.control import Action
from roundel.kernels.lowering.registry import Layouts, LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view
from roundel.kernels.view import dense_strides
from roundel.ops import Operator
from roundel.ops.tensor.reshape import Densify, Transpose
from roundel.passes.engine.reshape_helpers import only_moves_data
from roundel.passes.layout.permutation import Permuted
from roundel.passes.layout.runs import Run, transposed_runs

#: A copy is slow unless this many elements are contiguous on both sides.
_MIN_RUN = 4


class TransposeChain(FusedOp):
    """One copy, whose source has the length and the stride of each of `runs` as its axes."""

    name = "TRANSPOSES"
    runs: list[Run]

    @classmethod
    def fuse_ending_at(cls, last: Operator, dataflow: OperatorGraph) -> None:
        op = as_rearrangement(last) if isinstance(last, Transpose) else None
        parts: list[Operator] = []
        transposes: list[Permuted] = []
        fused = None
        while op and only_moves_data(op) and not isinstance(op, Densify):
            if op.x.is_variable or 0 in op.x.shape or op.x.size != last.output.size:
                break
            parts.append(op)
            if isinstance(op, Transpose):
                transposes.insert(0, Permuted(op.x, op.order))
                runs = transposed_runs(transposes) if len(transposes) > 1 else None
                if runs and _has_long_ends(runs):
                    fused = cls(last, parts[1:], [op.x], last.outputs)
                    fused.runs = runs
            op = as_rearrangement(dataflow.producer(op.x)) if dataflow.has_one_use(op.x) else None
        if fused:
            dataflow.fuse(fused)


def _has_long_ends(runs: list[Run]) -> bool:
    """Whether the runs that are contiguous in the source and in the result both fill vectors."""
    ends = [runs[-1], *(run for run in runs if run[1] == 1)]
    return all(size_hint(length) >= _MIN_RUN for length, _ in ends)


@lowers(TransposeChain, layouts=Layouts.UNSIGNED)
def transposes(op: TransposeChain, context: LoweringContext) -> list[Action]:
    shape, strides = zip(*op.runs, strict=True)
    source = context.view(op.node.operands[0]).restrided(shape, strides)
    return copy_view(source, context.view(op.output).restrided(shape, dense_strides(shape)))
