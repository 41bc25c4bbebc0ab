"""Fuses binary-coded (BCQ) matmuls with the transposes around them and their column groups."""

from collections.abc import Sequence

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, Tensor
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.control import Action
from roundel.kernels.copy import dense_copy
from roundel.kernels.expression import Expression
from roundel.kernels.low_bit.bcq_matmul import bcq_matmul
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.indexing import gather_slices
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.core.checks import known
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import AddN
from roundel.ops.nn.bcq import WORD_BITS, BcqFullyConnected
from roundel.ops.tensor.concat_split import SplitWithAxisInput
from roundel.ops.tensor.reshape_pad import Transpose


class FusedBcqMatmul(FusedOp):
    name = "FUSED_BCQ"

    def __init__(
        self,
        dataflow: OperatorGraph,
        groups: Sequence[BcqFullyConnected],
        around: Sequence[Operator],
        x: Tensor,
        output: Tensor,
    ) -> None:
        self.groups, self.x = groups, dataflow.source(x)
        consumer = dataflow.sole_consumer(output)
        #: Whether the output has the tokens first, unlike the operator's own.
        self.is_transposed = _is_transpose(consumer)
        after = [consumer] if consumer and self.is_transposed else []
        super().__init__(
            groups[0],
            [*groups[1:], *around, *after],
            [self.x.tensor, *(group.bias for group in groups)],
            after[0].outputs if after else (output,),
        )

    def macs(self) -> Dim:
        return sum(group.macs() for group in self.groups)

    @classmethod
    def fuse_at(cls, op: Operator, dataflow: OperatorGraph) -> None:
        if isinstance(op, BcqFullyConnected) and _has_constant_codes(op):
            dataflow.fuse(cls(dataflow, [op], [], op.x, op.output))
        if not isinstance(op, SplitWithAxisInput) or op.unknown_shape_inputs or op.split_axis:
            return
        consumers = [dataflow.sole_consumer(piece) for piece in op.outputs]
        groups = [consumer for consumer in consumers if isinstance(consumer, BcqFullyConnected)]
        if len(groups) < len(consumers) or not all(_is_group(g, groups) for g in groups):
            return
        total = dataflow.sole_consumer(groups[0].output)
        if not isinstance(total, AddN) or len(total.addends) != len(groups):
            return
        if all(dataflow.sole_consumer(group.output) is total for group in groups):
            dataflow.fuse(cls(dataflow, groups, [op, total], op.x, total.output))


def _is_transpose(op: Operator | None) -> bool:
    return isinstance(op, Transpose) and op.permutation.is_constant and op.order == (1, 0)


def _has_constant_codes(op: BcqFullyConnected) -> bool:
    constants = op.scales, op.binary, op.clusters
    return all(tensor.is_constant for tensor in constants) and 0 not in op.output.shape


def _is_group(op: BcqFullyConnected, groups: Sequence[BcqFullyConnected]) -> bool:
    """Whether the operator's columns can be joined to the other groups' in one matrix."""
    return (
        _has_constant_codes(op)
        and op.fused_activation_function is Activation.NONE
        and (op is groups[-1] or op.weights_hidden_size % WORD_BITS == 0)
        and np.array_equal(known(op.clusters), known(groups[0].clusters))
    )


@lowers(FusedBcqMatmul, fuses_epilogue=lambda op: op.is_transposed)
def fused_bcq_matmul(op: FusedBcqMatmul, context: LoweringContext) -> list[Action]:
    x = op.x.at(context).transposed([1, 0])
    x, copies = dense_copy(x) if x.strides[1] != 1 else (x, [])
    kernels, sums, ranks = bcq_matmul(context.target, x, [group.matrix for group in op.groups])
    actions: list[Action] = [*copies, *kernels]
    if ranks is not None:
        by_rank, sums = sums, View.scratch(sums.dtype, sums.shape)
        numbers = View.constant(ranks.astype(np.uint32)).expanded(0)
        params, output = (view.expanded(0).expanded(3) for view in (by_rank, sums))
        actions += gather_slices(params, numbers, output)

    def spread(view: View) -> View:
        view = view.broadcast(sums.shape)
        return view if op.is_transposed else view.transposed([1, 0])

    result: Expression = spread(sums)
    for bias in filter(None, (group.bias for group in op.groups)):
        result = add(result, spread(context.view(bias).reshaped([bias.size])))
    return [*actions, Map.of(context.epilogue(clamp(result, *op.groups[0].bounds)))]
