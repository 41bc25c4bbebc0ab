"""Stores a tied embedding once: the lookup reads the weights that the output layer has packed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, DType, Tensor
from roundel.kernels.control import Action
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.gemm.conv_gemm import ConvGemm
from roundel.kernels.gemm.packed_rows import GatherFromPanels
from roundel.kernels.lowering.registry import LoweringContext, lower_operator, lowers
from roundel.kernels.lowering.tensor.indexing import flat_indices
from roundel.ops import Operator
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.weighted import Arithmetic
from roundel.ops.tensor.gather import Gather

#: A smaller table is not worth a slower lookup.
_MIN_TABLE_BYTES = 1 << 20
#: Matrices are compared in pieces, so that different ones are told apart at once.
_ROWS_COMPARED = 256


class TiedProjection(FusedOp):
    """A FULLY_CONNECTED that is lowered once, for itself and for the lookups in its weights."""

    name = "TIED_FULLY_CONNECTED"

    def __init__(self, layer: FullyConnected) -> None:
        self.layer = layer
        self._actions: Sequence[Action] = ()
        super().__init__(layer, [], layer.inputs, layer.outputs)

    def macs(self) -> Dim:
        return self.layer.macs()

    def actions(self, context: LoweringContext) -> Sequence[Action]:
        if not self._actions:
            store = partial(Epilogue.of, context.view(self.layer.output))
            # The lookups need the weights as they are, and Winograd's inner product scales them.
            plain = replace(context, target=context.target.with_plain_sums(), epilogue=store)
            self._actions = lower_operator(self.layer, plain)
        return self._actions


class TiedGather(FusedOp):
    """An embedding lookup that reads its rows from the projection's packed weights."""

    name = "TIED_GATHER"

    def __init__(self, gather: Gather, projection: TiedProjection) -> None:
        self.gather, self.projection = gather, projection
        super().__init__(gather, [], gather.inputs, gather.outputs)


def fuse_tied_embedding(op: Operator, dataflow: OperatorGraph) -> None:
    if not isinstance(op, Gather) or op.indexed_axes != range(1):
        return
    table = op.params
    if table.data is None or table.size_in_bytes < _MIN_TABLE_BYTES:
        return
    available = filter(dataflow.is_available, dataflow.operators)
    layer = next((other for other in available if _multiplies_by(other, table)), None)
    if not isinstance(layer, FullyConnected):
        return
    projection = TiedProjection(layer)
    dataflow.fuse(projection)
    for user in dict.fromkeys(dataflow.consumers(table)):
        if isinstance(user, Gather) and user.indexed_axes == range(1):
            dataflow.fuse(TiedGather(user, projection))


def _multiplies_by(op: Operator, table: Tensor) -> bool:
    """Whether it is a float layer with the table as weights. Exporters often store it twice."""
    if not isinstance(op, FullyConnected) or op.arithmetic is not Arithmetic.FLOAT:
        return False
    weights = op.weights
    if weights.shape != table.shape or not weights.dtype is table.dtype is DType.FLOAT32:
        return False
    # Low-bit kernels share their panels with the lookup already, and `value` would decode it all.
    if any(tensor.blocks or tensor.block_type for tensor in (weights, table)):
        return False
    if weights.value is None or table.value is None or op.has_shuffled_weights:
        return False
    ours, theirs = weights.value.view(np.uint32), table.value.view(np.uint32)
    pieces = (slice(row, row + _ROWS_COMPARED) for row in range(0, len(ours), _ROWS_COMPARED))
    return op.output.size != 0 and all(np.array_equal(ours[rows], theirs[rows]) for rows in pieces)


@lowers(TiedProjection)
def tied_projection(op: TiedProjection, context: LoweringContext) -> Sequence[Action]:
    return op.actions(context)


@lowers(TiedGather)
def tied_gather(op: TiedGather, context: LoweringContext) -> Sequence[Action]:
    gather, (gemm, *others) = op.gather, op.projection.actions(context)
    if others or not isinstance(gemm, ConvGemm) or not GatherFromPanels.can_read(gemm):
        return lower_operator(gather, context)
    count, (rows, depth) = gather.indices.size, gather.params.shape
    tuples = context.view(gather.indices).reshaped([count, 1])
    indices, checks = flat_indices(tuples, (rows,), 0, gather.fault)
    output = context.view(gather.output).reshaped([count, depth])
    return [*checks, GatherFromPanels.of(gemm, indices, output)]
