"""Builds the integer products of a recurrent step from the Cortex-M assembly, where that suits."""

from collections.abc import Callable

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import is_static
from roundel.kernels.cortex_m.matrix_vector import MatrixVector, sums_scratch
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, with_result
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel
from roundel.kernels.map import Map
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target
from roundel.ops.numerics.fixed_point import Multiplier

#: With more rows, a GEMM's tiles reuse the weights enough to be faster.
MAX_VECTOR_ROWS = 4


def _suits_assembly(target: Target, x: View, operands: GemmOperands) -> bool:
    return (
        "dsp" in target.isa.features
        and x.dtype in (DType.INT8, DType.INT16)
        and is_static(x.shape)
        and 0 not in x.shape
        and x.strides[-1] == 1
        and operands.is_packable
        and operands.filter_type == np.int8
    )


def _matrix(operands: GemmOperands) -> Array:
    return operands.filters.reshape(len(operands.filters), -1)


def vector_product(
    target: Target, x: View, operands: GemmOperands, make_epilogue: Callable[[Expression], Epilogue]
) -> list[Kernel] | None:
    """Returns the kernels for `matmul`'s arguments: the sums in assembly, and then a map."""
    if not _suits_assembly(target, x, operands):
        return None
    sums = sums_scratch(require_static(x.shape[0]), len(operands.filters))
    product = MatrixVector.of(
        target.isa, x, _matrix(operands), operands.accumulators_at_zero(), sums
    )
    if product is None:
        return None
    result = operands.narrow_output_expression(RESULT) or operands.output_expression(RESULT)
    # The output may have any shape, so the sums join the epilogue once that is a matrix.
    epilogue = make_epilogue(result).changed(lambda view: view.reshaped(sums.shape))
    return [product, Map.of(Epilogue(epilogue.output, with_result(epilogue.expression, sums)))]


def gate_product(
    target: Target, x: View, operands: GemmOperands, output: View, *, accumulates: bool
) -> list[Kernel] | None:
    """Returns one kernel that also requantizes an int8 LSTM's gates, on a core without Helium."""
    if not _suits_assembly(target, x, operands):
        return None
    channels = len(operands.filters)
    has_room = sums_scratch(1, channels).strides[0] == channels and output.dtype is DType.INT32
    is_int16 = operands.bounds == DType.INT16.limits and not operands.output_zero_point
    is_scalar = target.isa.lanes == 1
    if not (operands.multiplier and has_room and is_int16 and is_scalar) or operands.wide:
        return None
    multiplier = Multiplier(*(np.broadcast_to(part, channels) for part in operands.multiplier))
    biases = operands.accumulators_at_zero()
    product = MatrixVector.of(
        target.isa, x, _matrix(operands), biases, output, multiplier, accumulates=accumulates
    )
    return [product] if product else None
