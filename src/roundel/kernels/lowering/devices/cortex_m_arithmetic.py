"""Lowers 8-bit softmax, and the elementwise steps of a layer norm, for Cortex-M4 and M55.

Operands of eight bits bound every intermediate value, which allows the short requantization.
"""

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import multiply, square, subtract
from roundel.kernels.arithmetic.requantize import Requantizer
from roundel.kernels.arithmetic.rescale import centred
from roundel.kernels.candidates import with_feature
from roundel.kernels.cortex_m.epilogues import requantized_within, scaled_within
from roundel.kernels.cortex_m.softmax import MAX_CLASSES, ShortRowSoftmax
from roundel.kernels.expression import Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import (
    LoweringContext,
    expression_candidate,
    lowering_candidate,
)
from roundel.kernels.view import View
from roundel.lang.targets import Target
from roundel.ops.math.elementwise import Binary, Mul, Requantizing, SquaredDifference
from roundel.ops.nn.softmax import Softmax

_HAS_DSP = with_feature("dsp")
_BYTES = DType.INT8, DType.UINT8
#: The greatest distance of a byte from its zero point.
_MAX_DISTANCE = 255


def _is_byte_softmax(op: Softmax) -> bool:
    return op.x.dtype in _BYTES and op.output.dtype in _BYTES and op.has_tflite_scale


@lowering_candidate(Softmax, priority=30, isa=_HAS_DSP, when=_is_byte_softmax)
def softmax(op: Softmax, context: LoweringContext) -> list[Kernel] | None:
    classes = op.x.shape[-1]
    if not isinstance(classes, int) or not 0 < classes < MAX_CLASSES:
        return None
    shape = product(op.x.shape[:-1]), classes
    x, output = (context.view(tensor).reshaped(shape) for tensor in (op.x, op.output))
    return [ShortRowSoftmax(x, output, View.constant(op.exponentials()[0].astype(np.int32)))]


def _has_two_byte_operands(op: Binary) -> bool:
    """With a constant scalar, a lookup table is cheaper still."""
    return op.is_quantized and all(
        t.dtype in _BYTES and not (t.is_constant and t.size == 1) for t in op.node.operands
    )


def _requantized(op: Requantizing, x: Expression, least: int, greatest: int) -> Expression:
    requantizer = Requantizer(op.multiplier(), op.output.zero_point, op.bounds)
    return requantized_within(x, requantizer, least, greatest)


@expression_candidate(Mul, priority=20, isa=_HAS_DSP)
def byte_product(op: Mul, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _has_two_byte_operands(op):
        return None
    products = multiply(centred(a, op.a), centred(b, op.b))
    return _requantized(op, products, -(_MAX_DISTANCE**2), _MAX_DISTANCE**2)


@expression_candidate(SquaredDifference, priority=20, isa=_HAS_DSP)
def byte_squared_difference(
    op: SquaredDifference, _: Target, a: Expression, b: Expression
) -> Expression | None:
    if not _has_two_byte_operands(op):
        return None
    largest = _MAX_DISTANCE << op.headroom
    terms = (
        scaled_within(multiply(centred(x, tensor), 1 << op.headroom), multiplier, largest)
        for x, tensor, multiplier in zip(
            (a, b), (op.a, op.b), op.operand_multipliers(), strict=True
        )
    )
    # Each operand's multiplier is at most one half.
    return _requantized(op, square(subtract(*terms)), 0, largest**2)
