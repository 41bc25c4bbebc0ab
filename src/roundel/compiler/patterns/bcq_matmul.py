"""Fuses binary-coded (BCQ) matmuls with the transposes around them and their column groups.

A product is in int8 if the graph rounds its input to int8 blocks and its levels lie on an int8
grid, as `quantization/weight_only` arranges. Any other uses lookup tables, at float precision.
"""

from collections.abc import Sequence

import numpy as np

from roundel.compiler.patterns.int8_rows import before_fake_quantizing
from roundel.compiler.patterns.operator_graph import Alias, FusedOp, OperatorGraph
from roundel.ir import Dim, DType, Tensor
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.control import Action
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.low_bit.bcq_int8_expansion import GatherBcqRows
from roundel.kernels.low_bit.bcq_int8_matmul import bcq_int8_matmul
from roundel.kernels.low_bit.bcq_int8_packing import BcqPanels, expands_exactly, pack_panels
from roundel.kernels.low_bit.bcq_matmul import bcq_matmul
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.indexing import flat_indices, gather_slices
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.lang.targets import Target
from roundel.ops import Operator
from roundel.ops.core.checks import known
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import AddN
from roundel.ops.nn.bcq import WORD_BITS, BcqFullyConnected, BcqGather
from roundel.ops.tensor.reshape import Transpose
from roundel.ops.tensor.split import SplitWithAxisInput


class FusedBcqMatmul(FusedOp):
    """A binary-coded product, or the sum of one for each group of columns."""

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
        self.matrices = [group.matrix for group in groups]
        unrounded = _before_rounding(self.x, dataflow)
        #: For a product in int8, the floats that it quantizes.
        self.unrounded = unrounded if unrounded and expands_exactly(self.matrices) else None
        self._panels: BcqPanels | None = None
        consumer = dataflow.sole_consumer(output)
        #: Whether the output has the tokens first, unlike the operator's own.
        self.is_transposed = _is_transpose(consumer)
        after = [consumer] if consumer and self.is_transposed else []
        super().__init__(
            groups[0],
            [*groups[1:], *around, *after],
            [self.unrounded or self.x.tensor, *(group.bias for group in groups)],
            after[0].outputs if after else (output,),
        )

    def macs(self) -> Dim:
        return sum(group.macs() for group in self.groups)

    def panels(self, target: Target) -> BcqPanels:
        self._panels = self._panels or pack_panels(target, self.matrices)
        return self._panels

    def fuse_with_tied_gathers(self, dataflow: OperatorGraph) -> None:
        """Fuses the product and, if it is in int8, the embedding lookups that share its codes."""
        dataflow.fuse(self)
        if not self.unrounded:
            return
        for number, matrix in enumerate(self.matrices):
            for user in filter(dataflow.is_available, dataflow.consumers(matrix.binary)):
                if isinstance(user, BcqGather) and (user.axis, user.matrix) == (0, matrix):
                    dataflow.fuse(TiedBcqGather(user, self, number))

    @classmethod
    def fuse_at(cls, op: Operator, dataflow: OperatorGraph) -> None:
        if isinstance(op, BcqFullyConnected) and _has_constant_codes(op):
            cls(dataflow, [op], [], op.x, op.output).fuse_with_tied_gathers(dataflow)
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
            cls(dataflow, groups, [op, total], op.x, total.output).fuse_with_tied_gathers(dataflow)


class TiedBcqGather(FusedOp):
    """A lookup in a tied embedding, which reads the codes that the output layer has packed."""

    name = "TIED_BCQ_GATHER"

    def __init__(self, gather: BcqGather, product: FusedBcqMatmul, group: int) -> None:
        self.gather, self.product, self.group = gather, product, group
        super().__init__(gather, [], [gather.indices], gather.outputs)


def _before_rounding(x: Alias, dataflow: OperatorGraph) -> Tensor | None:
    """Matches an input [column, token] of which each 32 columns are fake-quantized to int8."""
    columns, tokens = x.view.shape
    if x.view.strides[0] != 1 or (tokens != 1 and x.view.strides[1] != columns):
        return None
    found = before_fake_quantizing(x.tensor, dataflow)
    if found is None or found.x.shape[found.axis :] != (WORD_BITS,):
        return None
    return found.x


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


def _table_sums(op: FusedBcqMatmul, context: LoweringContext) -> tuple[View, list[Action]]:
    """Returns the sums, [token, row], and the kernels that compute them by lookup tables."""
    x = op.x.at(context).transposed([1, 0])
    x, copies = dense_copy(x) if x.strides[1] != 1 else (x, [])
    kernels, sums, ranks = bcq_matmul(context.target, x, op.matrices)
    actions: list[Action] = [*copies, *kernels]
    if ranks is not None:
        by_rank, sums = sums, View.scratch(sums.dtype, sums.shape)
        numbers = View.constant(ranks.astype(np.uint32)).expanded(0)
        params, output = (view.expanded(0).expanded(3) for view in (by_rank, sums))
        actions += gather_slices(params, numbers, output)
    return sums, actions


@lowers(FusedBcqMatmul, fuses_epilogue=lambda op: op.is_transposed)
def fused_bcq_matmul(op: FusedBcqMatmul, context: LoweringContext) -> Sequence[Action]:
    rows, tokens = op.groups[0].output.shape

    def spread(view: View) -> View:
        view = view.broadcast((tokens, rows))
        return view if op.is_transposed else view.transposed([1, 0])

    def finished(result: Expression) -> Epilogue:
        for bias in filter(None, (group.bias for group in op.groups)):
            result = add(result, spread(context.view(bias).reshaped([bias.size])))
        return context.epilogue(clamp(result, *op.groups[0].bounds))

    if op.unrounded is None:
        sums, actions = _table_sums(op, context)
        return [*actions, Map.of(finished(spread(sums)))]
    panels = op.panels(context.target)
    x = context.view(op.unrounded).reshaped([tokens, panels.borders[-1], WORD_BITS])
    if op.is_transposed:
        return bcq_int8_matmul(context.target, x, panels, finished(RESULT))
    sums = View.scratch(DType.FLOAT32, (tokens, rows))
    kernels = bcq_int8_matmul(context.target, x, panels, Epilogue(sums))
    return [*kernels, Map.of(finished(spread(sums)))]


@lowers(TiedBcqGather)
def tied_bcq_gather(op: TiedBcqGather, context: LoweringContext) -> list[Action]:
    gather, count = op.gather, op.gather.indices.size
    tuples = context.view(gather.indices).reshaped([count, 1])
    indices, checks = flat_indices(tuples, (gather.matrix.rows,), 0, gather.fault)
    output = context.view(gather.output).reshaped([count, gather.matrix.columns])
    return [*checks, GatherBcqRows(op.product.panels(context.target), op.group, indices, output)]
