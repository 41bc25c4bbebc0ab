"""Lowers quantized softmax, and arithmetic on two quantized tensors, for Cortex-M4 and M55.

Operands of 8 or 16 bits bound every intermediate value, which allows the short requantization.
"""

from collections.abc import Iterable

import numpy as np

from roundel.ir import DType, Tensor
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import add, multiply, square, subtract
from roundel.kernels.arithmetic.requantize import Requantizer
from roundel.kernels.arithmetic.rescale import centred
from roundel.kernels.candidates import with_feature
from roundel.kernels.cortex_m.epilogues import Limits, requantized_within, scaled_within
from roundel.kernels.cortex_m.softmax import (
    MAX_CLASSES,
    MAX_EXPONENT,
    ShortByteSoftmax,
    ShortInt16Softmax,
)
from roundel.kernels.expression import Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import (
    LoweringContext,
    expression_candidate,
    lowering_candidate,
)
from roundel.kernels.view import View
from roundel.lang.targets import Target
from roundel.ops.math.elementwise import (
    Add,
    Additive,
    Binary,
    Mul,
    OnCommonScale,
    Requantizing,
    SquaredDifference,
    Sub,
)
from roundel.ops.nn.softmax import Softmax

_HAS_DSP = with_feature("dsp")
_BYTES = DType.INT8, DType.UINT8


@lowering_candidate(Softmax, priority=30, isa=_HAS_DSP)
def softmax(op: Softmax, context: LoweringContext) -> list[Kernel] | None:
    classes = op.x.shape[-1]
    if op.x.dtype is DType.FLOAT32 or not op.has_tflite_scale:
        return None
    if not isinstance(classes, int) or not 0 < classes < MAX_CLASSES:
        return None
    shape = product(op.x.shape[:-1]), classes
    x, output = (context.view(tensor).reshaped(shape) for tensor in (op.x, op.output))
    if op.x.dtype in _BYTES and op.output.dtype in _BYTES:
        return [ShortByteSoftmax(x, output, View.constant(op.exponentials()[0].astype(np.int32)))]
    if op.x.dtype is op.output.dtype is DType.INT16 and op.output.zero_point == 0:
        (mantissa,), (exponent,) = op.int16_multiplier()
        if exponent <= MAX_EXPONENT:
            tables = View.constant(op.int16_tables().astype(np.int16))
            return [ShortInt16Softmax(x, output, tables, int(mantissa), int(exponent))]
    return None


def _has_narrow_operands(op: Binary) -> bool:
    """Whether both operands are bytes, or both are symmetric int16.

    With a constant byte for one operand, a lookup table is cheaper still.
    """
    operands = op.node.operands
    if not op.is_quantized or any(tensor.scales.size > 1 for tensor in operands):
        return False
    if all(tensor.dtype is DType.INT16 for tensor in operands):
        return not any(tensor.zero_point for tensor in operands)
    return all(t.dtype in _BYTES and not (t.is_constant and t.size == 1) for t in operands)


def _limits(tensor: Tensor, shift: int = 0) -> Limits:
    """Returns the range of a tensor's values, less the zero point and shifted left."""
    least, greatest = (int(end - tensor.zero_point) << shift for end in tensor.dtype.limits)
    return least, greatest


def _requantized(op: Requantizing, x: Expression, outcomes: Iterable[int]) -> Expression:
    """Requantizes an x whose extremes are among the outcomes."""
    least, *_, greatest = sorted(outcomes)
    requantizer = Requantizer(op.multiplier(), op.output.zero_point, op.bounds)
    return requantized_within(x, requantizer, (least, greatest))


def _combined(
    op: OnCommonScale, a: Expression, b: Expression, sign: int
) -> tuple[Expression, list[int]]:
    """Returns a + sign * b on the common scale, and its values at the operands' extremes."""
    terms, ends = [], []
    for x, tensor, multiplier in zip(
        (a, b), op.node.operands, op.operand_multipliers(), strict=True
    ):
        shifted = multiply(centred(x, tensor), 1 << op.headroom)
        limits = _limits(tensor, op.headroom)
        terms.append(scaled_within(shifted, multiplier, limits))
        ends.append(multiplier.apply(np.array(limits)))
    corners = np.add.outer(ends[0], sign * ends[1])
    return (add if sign > 0 else subtract)(*terms), corners.reshape(-1).tolist()


# Powers of two have cheaper forms still, which come first.
@expression_candidate(Mul, priority=5, isa=_HAS_DSP)
def narrow_product(op: Mul, _: Target, a: Expression, b: Expression) -> Expression | None:
    if not _has_narrow_operands(op):
        return None
    corners = (x * y for x in _limits(op.a) for y in _limits(op.b))
    return _requantized(op, multiply(centred(a, op.a), centred(b, op.b)), corners)


@expression_candidate(Add, priority=5, isa=_HAS_DSP)
@expression_candidate(Sub, priority=5, isa=_HAS_DSP)
def int16_sum(op: Additive, _: Target, a: Expression, b: Expression) -> Expression | None:
    if op.a.dtype is not DType.INT16 or not _has_narrow_operands(op):
        return None
    return _requantized(op, *_combined(op, a, b, op.sign))


@expression_candidate(SquaredDifference, priority=5, isa=_HAS_DSP)
def narrow_squared_difference(
    op: SquaredDifference, _: Target, a: Expression, b: Expression
) -> Expression | None:
    if not _has_narrow_operands(op):
        return None
    difference, corners = _combined(op, a, b, -1)
    return _requantized(op, square(difference), [0, *(corner**2 for corner in corners)])
