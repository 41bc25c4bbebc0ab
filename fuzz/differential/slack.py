"""Forward error analysis: the slack of an operator's results, from that of its operands.

Each rule adds what the operands' slack can do to the result, and the operator's own rounding.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from fuzz.differential import slack_of_sums as sums
from fuzz.differential.estimate import Estimate, distance
from fuzz.differential.slack_of_sums import ROUNDING
from roundel import reference
from roundel.ir import Array, DType, Tensor
from roundel.ops import Operator
from roundel.ops.math.elementwise import Broadcasting, Unary
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.base import DataMovement

Given = Sequence[Estimate | None]

#: What is promised of any one operator, as a share of its output's largest magnitude.
PROMISED = 1e-4
#: Kernels may flush what is smaller to zero.
_LEAST = 2.0**-120
_NEVER_ROUND = {
    *("ABS", "NEG", "SIGN", "FLOOR", "CEIL", "ROUND", "CAST", "DEQUANTIZE", "FAKE_QUANT"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "MAXIMUM", "MINIMUM"),
    *("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR"),
}
_ROUND_ONCE = {"MUL", "DIV", "SQUARE", "SQUARED_DIFFERENCE", "SQRT", "PRELU", "LEAKY_RELU"}
_ROUND_A_SERIES = {"EXP", "LOG", "RSQRT", "TANH", "LOGISTIC", "ELU"}
_ADD = {"ADD", "SUB", "ADD_N"}
#: The steepest slopes of the curves whose extremes need not be at the ends of an interval.
_SLOPES = {"SIN": 1.0, "COS": 1.0, "GELU": 1.2, "HARD_SWISH": 1.5}
_PICK = {"MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR"}
_AVERAGE = {"AVERAGE_POOL_2D", "MEAN", "SUM", "CUMSUM", "RESIZE_BILINEAR"}
_BY_ROW = {"SOFTMAX", "LOG_SOFTMAX"}
_NORMS = {"RMS_NORM", "L2_NORMALIZATION", "INSTANCE_NORM"}


def slack_of(op: Operator, given: Given, values: Sequence[Array]) -> list[Array]:
    operands = [estimate for estimate in given if estimate]
    is_exact = all(estimate.is_exact for estimate in operands)
    floats = [value.dtype.kind in "fc" for value in values]
    keeps = isinstance(op, DataMovement) or op.name in _NEVER_ROUND or not any(floats)
    if op.reads_only_shapes or (is_exact and keeps):
        return [np.zeros(value.shape) for value in values]
    with np.errstate(all="ignore"):
        found = _by_rule(op, given, values[0]) if operands else None
    if found is None:
        found = [_promised(op, value) if is_exact else np.array(np.inf) for value in values]
    return [
        np.broadcast_to(np.where(slack <= (np.inf if is_float else 0), slack, np.inf), value.shape)
        for slack, value, is_float in zip(found, values, floats, strict=True)
    ]


def _promised(op: Operator, value: Array) -> Array:
    if value.dtype.kind not in "fc":
        return np.zeros(())
    # A hybrid recurrence quantizes its own rounded results.
    if op.state_inputs and any(tensor.is_quantized for tensor in op.node.operands):
        return np.array(np.inf)
    return np.array(PROMISED * np.abs(value[np.isfinite(value)]).max(initial=0) + _LEAST)


def _by_rule(op: Operator, given: Given, value: Array) -> list[Array] | None:
    operands = [estimate for estimate in given if estimate]
    x, result = operands[0], Estimate.exactly(value)
    if isinstance(op, DataMovement):
        return _moved(op, given, op.sources)
    if op.name in _PICK:
        return _moved(op, given, op.node.operands[:1])
    if op.name in _AVERAGE:
        return _averaged(op, given, x, value)
    if isinstance(op, WeightedSum):
        return [sums.of_layer(op, given) + _LEAST * (value.dtype.kind == "f")]
    if isinstance(op, BatchMatMul):
        return [sums.of_product(op, *operands) + _LEAST * (value.dtype.kind == "f")]
    if op.name in _BY_ROW | _NORMS and value.dtype.kind == "f":
        rule = sums.of_softmax if op.name in _BY_ROW else sums.of_norm
        return [rule(op, operands, result) + _LEAST]
    if op.name in _BY_ROW or op.name in ("ARG_MAX", "ARG_MIN"):
        return None
    if op.name == "SELECT_V2":
        condition, a, b = operands
        return [np.where(condition.value, a.slack, b.slack) + condition.slack]
    if isinstance(op, Unary | Broadcasting) and op.name != "SELECT":
        rounding = _rounding(op, operands, result)
        return None if rounding is None else [_elementwise(op, operands, value) + rounding]
    return None


def _results(op: Operator, inputs: Sequence[Tensor | None], dtype: DType | None) -> list[Array]:
    """Of the same node on other inputs and, if given, with plain outputs of another type."""
    outputs = tuple(Tensor("", dtype, t.shape) if dtype else t for t in op.outputs)
    options, field = op.node.options, "fused_activation_function"
    if dtype and options and field in options.fields:
        options = options._replace(fields={**options.fields, field: 0})
    return reference.evaluate(
        replace(op.node, inputs=tuple(inputs), outputs=outputs, options=options)
    )


def _floats(value: Array) -> Tensor:
    return Tensor.constant("", np.asarray(value, np.float32))


def _moved(op: Operator, given: Given, sources: Sequence[Tensor]) -> list[Array] | None:
    """Slack goes where the elements go. The extreme of several errs as the worst of them does."""
    pairs = list(zip(op.node.inputs, given, strict=True))
    if any(x and not x.is_exact for tensor, x in pairs if tensor not in sources):
        return None
    sign = -1 if op.name == "REDUCE_MIN" else 1
    inputs = [_floats(sign * x.slack) if x and t in sources else t for t, x in pairs]
    return [np.maximum(sign * slack, 0) for slack in _results(op, inputs, DType.FLOAT32)]


def _averaged(op: Operator, given: Given, x: Estimate, value: Array) -> list[Array] | None:
    """For sums with no negative weight."""
    slack = x.slack
    if value.dtype.kind == "f":
        terms = x.value.size / max(value.size, 1)
        if op.name == "RESIZE_BILINEAR":
            # Its weights come from positions, which are rounded too.
            slack = slack + ROUNDING * max(x.value.shape[1:3]) * x.size.max(initial=0)
        elif op.name == "CUMSUM":
            terms = max(x.value.shape)
        elif op.name == "AVERAGE_POOL_2D":
            terms = vars(op)["filter_height"] * vars(op)["filter_width"]
        slack = slack + ROUNDING * (1 + terms / 8) * x.size
    return _results(op, [_floats(slack), *op.node.inputs[1:]], DType.FLOAT32)


def _rounding(op: Operator, operands: Sequence[Estimate], result: Estimate) -> Array | None:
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
    return np.asarray(ROUNDING * size + _LEAST)


def _elementwise(op: Operator, operands: Sequence[Estimate], value: Array) -> Array:
    """The most that the result moves at the corners of the operands' intervals, and at zero."""
    is_open = reduce(np.logical_or, (x.is_open for x in operands))
    if op.name in _SLOPES:
        return operands[0].slack * _SLOPES[op.name]
    if op.name in ("EQUAL", "NOT_EQUAL", "FLOOR_MOD") and operands[0].value.dtype.kind == "f":
        a, b = operands
        reach = a.slack + b.slack
        return np.where((reach > 0) & (distance(a.value, b.value) <= reach), np.inf, 0)
    slack = np.where(is_open, np.inf, np.zeros(value.shape))
    has_pole = op.name in ("DIV", "RSQRT")
    for corner in product(*(_points(x, has_pole=has_pole) for x in operands)):
        inputs = list(map(reference.with_value, op.node.operands, corner))
        slack = np.maximum(slack, distance(_results(op, inputs, None)[0], value))
    return slack


def _points(x: Estimate, *, has_pole: bool) -> list[Array]:
    if x.value.dtype != np.float32:
        return [x.value]
    reach = np.where(x.is_open, 0, x.slack)
    ends = [x.value] if x.is_exact else [x.value - reach, x.value + reach]
    # No engine promises the sign of a zero, which a pole turns into that of an infinity.
    is_near_zero = np.abs(x.value) <= reach
    zeros = (0.0, -0.0) if has_pole else () if x.is_exact else (0.0,)
    ends += [np.where(is_near_zero, zero, x.value) for zero in zeros if is_near_zero.any()]
    return [np.asarray(end, np.float32) for end in ends]
