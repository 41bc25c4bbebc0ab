"""Stores a tied embedding once: the lookup reads the weights that the output layer has packed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, DType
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
            self._actions = lower_operator(self.layer, replace(context, epilogue=store))
        return self._actions


class TiedGather(FusedOp):
    name = "TIED_GATHER"

    def __init__(self, gather: Gather, projection: TiedProjection) -> None:
        self.gather, self.projection = gather, projection
        super().__init__(gather, [], gather.inputs, gather.outputs)


def fuse_tied_embedding(layer: Operator, dataflow: OperatorGraph) -> None:
    if not isinstance(layer, FullyConnected) or layer.arithmetic is not Arithmetic.FLOAT:
        return
    table = layer.weights
    is_plain = table.dtype is DType.FLOAT32 and not layer.has_shuffled_weights
    if not is_plain or table.data is None or table.size_in_bytes < _MIN_TABLE_BYTES:
        return
    others = [op for op in dataflow.consumers(table) if op is not layer]
    lookups = [
        op
        for op in others
        if isinstance(op, Gather) and op.indexed_axes == range(1) and dataflow.is_available(op)
    ]
    if lookups and lookups == others and layer.output.size != 0:
        projection = TiedProjection(layer)
        for fused in (projection, *(TiedGather(op, projection) for op in lookups)):
            dataflow.fuse(fused)


@lowers(TiedProjection)
def tied_projection(op: TiedProjection, context: LoweringContext) -> Sequence[Action]:
    return op.actions(context)


@lowers(TiedGather)
def tied_gather(op: TiedGather, context: LoweringContext) -> Sequence[Action]:
    gather, gemm = op.gather, op.projection.actions(context)[-1]
    if not isinstance(gemm, ConvGemm) or not GatherFromPanels.can_read(gemm):
        return lower_operator(gather, context)
    count, (rows, depth) = gather.indices.size, gather.params.shape
    tuples = context.view(gather.indices).reshaped([count, 1])
    indices, checks = flat_indices(tuples, (rows,), 0, gather.fault)
    output = context.view(gather.output).reshaped([count, depth])
    return [*checks, GatherFromPanels.of(gemm, indices, output)]
