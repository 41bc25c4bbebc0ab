"""Keeps one copy in flash of the weights that several products share, as unrolled steps do.

The usual kernels pack a layer's bias and multipliers among its weights, so each step with scales of
its own would get another copy. These products multiply by the bare weights, and do the rest in
their epilogues.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, DType
from roundel.ir.dims import is_static, size_hint
from roundel.kernels.cortex_m.shared_matrix_vector import SharedMatrixVector
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.matmul import matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.convolution import fully_connected_operands
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.recurrent.device_product import MAX_VECTOR_ROWS, vector_product
from roundel.kernels.recurrent.shared_scales import FactoredMultipliers, shared_output_expression
from roundel.lang.targets.dsp import Dsp
from roundel.ops.core.checks import known
from roundel.ops.nn.matmul import FullyConnected


class SharedProduct(FusedOp):
    """A quantized FULLY_CONNECTED whose weights serve others too, at other scales."""

    name = "SHARED_FULLY_CONNECTED"
    anchor: FullyConnected

    def macs(self) -> Dim:
        return self.anchor.macs()


def share_weights(dataflow: OperatorGraph) -> None:
    """Marks the products of equal weights, unless they would be packed alike anyway."""
    users: dict[Hashable, list[FullyConnected]] = defaultdict(list)
    for op in dataflow.operators:
        if isinstance(op, FullyConnected) and dataflow.is_available(op) and _can_share(op):
            users[op.weights.shape, known(op.weights).tobytes()].append(op)
    for products in users.values():
        if len(set(map(_packed_with_weights, products))) > 1:
            for op in products:
                dataflow.fuse(SharedProduct(op, (), op.inputs, op.outputs))


def _can_share(op: FullyConnected) -> bool:
    return (
        op.x.dtype in (DType.INT8, DType.INT16)
        and op.output.dtype is op.x.dtype
        and op.weights.file_dtype is DType.INT8
        and op.weights.is_constant
        and not op.weight_zero_points.any()
        and (op.bias is None or op.bias.is_constant)
        and is_static(op.output.shape)
        and 0 not in (*op.output.shape, *op.weights.shape)
        and size_hint(op.output.size) <= MAX_VECTOR_ROWS * size_hint(op.channels)
        and _sums_fit_int32(op)
    )


def _sums_fit_int32(op: FullyConnected) -> bool:
    largest_input = abs(op.x.zero_point) - op.x.dtype.limits[0]
    return int(np.abs(known(op.weights), dtype=np.int64).sum(axis=1).max()) * largest_input < 2**31


def _packed_with_weights(op: FullyConnected) -> Hashable:
    bias = op.bias.value if op.bias else None
    return (
        tuple(part.tobytes() for part in op.multiplier()),
        op.x.zero_point,
        op.output.zero_point,
        None if bias is None else bias.tobytes(),
    )


# The epilogue already fills a small core's registers, so no other operator is fused into it.
@lowers(SharedProduct)
def shared_product(op: SharedProduct, context: LoweringContext) -> list[Kernel]:
    layer = op.anchor
    x, operands, make_epilogue, setup, _ = fully_connected_operands(layer, context)
    bare = GemmOperands(operands.weights, input_limits=operands.input_limits)
    ratio = layer.x.scale / layer.output.scale
    assert operands.multiplier is not None
    factors = FactoredMultipliers.of(operands.multiplier, layer.weights.scales, ratio)
    is_scalar_dsp = isinstance(context.target.isa, Dsp) and context.target.isa.lanes == 1
    if factors and is_scalar_dsp and x.dtype is DType.INT8 and x.strides[-1] == 1:
        output = context.view(layer.output).reshaped([x.shape[0], layer.channels])
        if kernel := SharedMatrixVector.of_step(x, operands, factors, output):
            return [*setup, kernel]

    def finish(sums: Expression) -> Epilogue:
        return make_epilogue(shared_output_expression(operands, factors, sums))

    kernels = vector_product(context.target, x, bare, finish)
    return [*setup, *(kernels or matmul(context.target, x, bare, finish))]
