"""Bounds the error of an operator's results from its operands', by forward error analysis.

Each rule adds what the operands' errors can do to the result, and the operator's own rounding.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from fuzz.differential import dot_product_bounds as sums
from fuzz.differential.bounded_value import BoundedValue, distance
from fuzz.differential.dot_product_bounds import ROUNDING
from roundel import reference
from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.math.elementwise import Broadcasting, Unary
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.base import DataMovement

Operands = Sequence[BoundedValue | None]

#: The documented tolerance of one operator, relative to its output's largest magnitude.
OPERATOR_TOLERANCE = 1e-4
#: Kernels may flush smaller values to zero.
_UNDERFLOW = 2.0**-120
_NEVER_ROUND = {
    *("ABS", "NEG", "SIGN", "FLOOR", "CEIL", "ROUND", "CAST", "DEQUANTIZE", "FAKE_QUANT"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "MAXIMUM", "MINIMUM"),
    *("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR"),
}
_ROUND_ONCE = {"MUL", "DIV", "SQUARE", "SQUARED_DIFFERENCE", "SQRT", "PRELU", "LEAKY_RELU"}
_ROUND_A_SERIES = {"EXP", "LOG", "RSQRT", "TANH", "LOGISTIC", "ELU"}
_ADD = {"ADD", "SUB", "ADD_N"}
#: The steepest slopes of the functions that are not monotonic.
_SLOPES = {"SIN": 1.0, "COS": 1.0, "GELU": 1.2, "HARD_SWISH": 1.5}
_PICK = {"MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR"}
_AVERAGE = {"AVERAGE_POOL_2D", "MEAN", "SUM", "CUMSUM", "RESIZE_BILINEAR"}
_BY_ROW = {"SOFTMAX", "LOG_SOFTMAX"}
_NORMS = {"RMS_NORM", "L2_NORMALIZATION", "INSTANCE_NORM"}


def error_bounds_of(op: Operator, arguments: Operands, values: Sequence[Array]) -> list[Array]:
    operands = [estimate for estimate in arguments if estimate]
    is_exact = all(estimate.is_exact for estimate in operands)
    floats = [value.dtype.kind in "fc" for value in values]
    keeps = isinstance(op, DataMovement) or op.name in _NEVER_ROUND or not any(floats)
    if op.reads_only_shapes or (is_exact and keeps):
        return [np.zeros(value.shape) for value in values]
    with np.errstate(all="ignore"):
        found = _by_rule(op, arguments, values[0]) if operands else None
    if found is None:
        found = [_default_bound(op, value) if is_exact else np.array(np.inf) for value in values]
    return [
        np.broadcast_to(np.where(bound <= (np.inf if is_float else 0), bound, np.inf), value.shape)
        for bound, value, is_float in zip(found, values, floats, strict=True)
    ]


def _default_bound(op: Operator, value: Array) -> Array:
    if value.dtype.kind not in "fc":
        return np.zeros(())
    # A hybrid recurrence quantizes its own rounded results.
    if op.state_inputs and any(tensor.is_quantized for tensor in op.node.operands):
        return np.array(np.inf)
    return np.array(
        OPERATOR_TOLERANCE * np.abs(value[np.isfinite(value)]).max(initial=0) + _UNDERFLOW
    )


def _by_rule(op: Operator, arguments: Operands, value: Array) -> list[Array] | None:
    operands = [estimate for estimate in arguments if estimate]
    x, result = operands[0], BoundedValue.exactly(value)
    if isinstance(op, DataMovement):
        return _moved(op, arguments, op.sources)
    if op.name in _PICK:
        return _moved(op, arguments, op.node.operands[:1])
    if op.name in _AVERAGE:
        return _averaged(op, arguments, x, value)
    underflow = _UNDERFLOW if value.dtype.kind == "f" else 0
    if isinstance(op, WeightedSum):
        return [sums.of_layer(op, arguments) + underflow]
    if isinstance(op, BatchMatMul):
        return [sums.of_product(op, *operands) + underflow]
    if op.name in _BY_ROW | _NORMS and value.dtype.kind == "f":
        rule = sums.of_softmax if op.name in _BY_ROW else sums.of_norm
        return [rule(op, operands, result) + _UNDERFLOW]
    if op.name in _BY_ROW or op.name in ("ARG_MAX", "ARG_MIN"):
        return None
    if op.name == "SELECT_V2":
        condition, a, b = operands
        return [np.where(condition.value, a.bound, b.bound) + condition.bound]
    if isinstance(op, Unary | Broadcasting) and op.name != "SELECT":
        rounding = _rounding(op, operands, result)
        return None if rounding is None else [_elementwise(op, operands, value) + rounding]
    return None


def _results(op: Operator, inputs: Sequence[Tensor | None], dtype: DType | None) -> list[Array]:
    """Evaluates the node on other inputs and, if `dtype` is given, with unquantized outputs."""
    outputs = tuple(Tensor("", dtype, t.shape) if dtype else t for t in op.outputs)
    options, field = op.node.options, "fused_activation_function"
    if dtype and options and field in options.fields:
        options = options._replace(fields={**options.fields, field: 0})
    return reference.evaluate(
        replace(op.node, inputs=tuple(inputs), outputs=outputs, options=options)
    )


def _floats(value: Array) -> Tensor:
    return Tensor.constant("", np.asarray(value, np.float32))


def _moved(op: Operator, arguments: Operands, sources: Sequence[Tensor]) -> list[Array] | None:
    """Moves the bounds with the elements. A maximum or minimum takes its inputs' worst bound."""
    pairs = list(zip(op.node.inputs, arguments, strict=True))
    if any(x and not x.is_exact for tensor, x in pairs if tensor not in sources):
        return None
    sign = -1 if op.name == "REDUCE_MIN" else 1
    inputs = [_floats(sign * x.bound) if x and t in sources else t for t, x in pairs]
    return [np.maximum(sign * bound, 0) for bound in _results(op, inputs, DType.FLOAT32)]


def _averaged(
    op: Operator, arguments: Operands, x: BoundedValue, value: Array
) -> list[Array] | None:
    """Bounds a sum without negative weights, by applying it to the bounds."""
    bound = x.bound
    if value.dtype.kind == "f":
        terms = x.value.size / max(value.size, 1)
        if op.name == "RESIZE_BILINEAR":
            # Its weights come from positions, which are rounded too.
            bound = bound + ROUNDING * max(x.value.shape[1:3]) * x.size.max(initial=0)
        elif op.name == "CUMSUM":
            terms = max(x.value.shape)
        elif op.name == "AVERAGE_POOL_2D":
            terms = vars(op)["filter_height"] * vars(op)["filter_width"]
        bound = bound + ROUNDING * (1 + terms / 8) * x.size
    return _results(op, [_floats(bound), *op.node.inputs[1:]], DType.FLOAT32)


def _rounding(op: Operator, operands: Sequence[BoundedValue], result: BoundedValue) -> Array | None:
    if result.value.dtype.kind != "f" or op.name in _NEVER_ROUND:
        return np.zeros(())
    # Sums may be regrouped, so they round at the size of their terms.
    if op.name in _ADD:
        size = reduce(np.add, (x.size for x in operands))
    elif op.name in _ROUND_ONCE:
        size = result.size
    elif op.name in _ROUND_A_SERIES:
        size = 8 * result.size
    elif op.name in _SLOPES:
        size = 8 * (result.size + operands[0].size)
    else:
        return None
    return np.asarray(ROUNDING * size + _UNDERFLOW)


def _elementwise(op: Operator, operands: Sequence[BoundedValue], value: Array) -> Array:
    """Returns the result's largest change at the corners of the operands' intervals and at 0."""
    is_undetermined = reduce(np.logical_or, (x.is_undetermined for x in operands))
    if op.name in _SLOPES:
        return operands[0].bound * _SLOPES[op.name]
    if op.name in ("EQUAL", "NOT_EQUAL", "FLOOR_MOD") and operands[0].value.dtype.kind == "f":
        a, b = operands
        reach = a.bound + b.bound
        return np.where((reach > 0) & (distance(a.value, b.value) <= reach), np.inf, 0)
    bound = np.where(is_undetermined, np.inf, np.zeros(value.shape))
    has_pole = op.name in ("DIV", "RSQRT")
    for corner in product(*(_points(x, has_pole=has_pole) for x in operands)):
        inputs = list(map(reference.with_value, op.node.operands, corner))
        bound = np.maximum(bound, distance(_results(op, inputs, None)[0], value))
    return bound


def _points(x: BoundedValue, *, has_pole: bool) -> list[Array]:
    if x.value.dtype != np.float32:
        return [x.value]
    reach = np.where(x.is_undetermined, 0, x.bound)
    ends = [x.value] if x.is_exact else [x.value - reach, x.value + reach]
    # No engine promises the sign of a zero, which a pole turns into that of an infinity.
    is_near_zero = np.abs(x.value) <= reach
    zeros = [] if x.is_exact else [0.0]
    if has_pole:
        zeros = [0.0, -0.0]
    ends += [np.where(is_near_zero, zero, x.value) for zero in zeros if is_near_zero.any()]
    return [np.asarray(end, np.float32) for end in ends]
