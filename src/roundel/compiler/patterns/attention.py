"""Fuses decomposed attention (matmul, elementwise scoring, softmax, matmul) into one kernel."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from roundel.compiler.patterns.attention_operands import Operand, find_operand
from roundel.compiler.patterns.int8_cache import find_int8_cache
from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.arithmetic.formulas import multiply
from roundel.kernels.attention.int8_rows import Int8Rows
from roundel.kernels.attention.plan import Scoring, flash_attention, quantize_rows
from roundel.kernels.attention.visibility import KeyLimits
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import EXPRESSIONS, LoweringContext, has_expression, lowers
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add, Mul
from roundel.ops.math.logic import Equal, GreaterEqual, LessEqual, LogicalNot, NotEqual, SelectV2
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.softmax import Softmax
from roundel.ops.nn.weighted import Arithmetic
from roundel.passes.engine.matcher import Const, Op, Pattern, Var, activation_of, find_matches

_MAX_SCORING_STEPS = 6


def _mask_unless_ordered(low: Pattern, high: Pattern) -> Pattern:
    """Matches SELECT_V2(low <= high, scores, fill)."""
    test = Op(LessEqual, low, high, shared=True, plain_float=False)
    test_reversed = Op(GreaterEqual, high, low, shared=True, plain_float=False)
    return Op(SelectV2.name, test | test_reversed, Var(), Const("fill"))


_CAUSAL_MASK = _mask_unless_ordered(Const("keys"), Var("limit"))
_WINDOW_MASK = _mask_unless_ordered(Var("limit"), Const("keys"))
_P, _ZERO = Var("p"), Const(value=0)
_IS_NUMBER = Op(Equal, _P, _P, name="test", plain_float=False)
_IS_NAN = Op(NotEqual, _P, _P, name="test", plain_float=False) | Op(
    LogicalNot, _IS_NUMBER, name="negation", plain_float=False
)
_NAN_GUARD = Op(SelectV2.name, _IS_NUMBER, _P, _ZERO) | Op(SelectV2.name, _IS_NAN, _ZERO, _P)


class AttentionParts(NamedTuple):
    """The operators of decomposed attention."""

    #: Multiplies the queries by the keys.
    first: BatchMatMul
    #: The elementwise operators that scale and mask those products.
    scoring: Sequence[Operator]
    softmax: Softmax
    nan_guard: Sequence[Operator]
    #: Multiplies the probabilities by the values.
    second: BatchMatMul

    @property
    def shapes_fit(self) -> bool:
        """Whether nothing enlarges the scores, and the depths are static, as one kernel needs."""
        first, second = self.first, self.second
        steps = (*self.scoring, *self.nan_guard)
        shapes = first.output.shape, first.lhs_matrix, second.output.shape
        return (
            all(op.output.shape == first.output.shape for op in steps)
            and first.output.shape == (*second.output.shape[:-1], second.rhs_matrix[0])
            and first.lhs_matrix[1] == first.rhs_matrix[0]
            and not any(0 in shape for shape in shapes)
            and is_static(shape[-1] for shape in shapes[1:])
        )

    def operands(self, dataflow: OperatorGraph) -> list[Operand]:
        """Returns the queries, keys and values, which are int8 only if all three are."""
        queries, keys, values = self._operands(dataflow, as_int8=True)
        if queries.is_int8 and not (keys.is_int8 or values.is_int8):
            keys = _in_int8_cache(keys, not self.first.adjoint_rhs, dataflow, are_keys=True)
            values = _in_int8_cache(values, self.second.adjoint_rhs, dataflow, are_keys=False)
        if queries.is_int8 and keys.is_int8 and values.is_int8:
            return [queries, keys, values]
        return self._operands(dataflow, as_int8=False)

    def _operands(self, dataflow: OperatorGraph, *, as_int8: bool) -> list[Operand]:
        first, second = self.first, self.second

        def find(tensor: Tensor, is_adjoint: bool, **allowed: Any) -> Operand:
            depth_axis = -2 if is_adjoint else -1
            return find_operand(
                tensor, dataflow, int8_axis=depth_axis if as_int8 else None, **allowed
            )

        key_axis = -2 if first.adjoint_rhs else -1
        # Heads are read without their repeats only if the keys and the values agree on those.
        for repeated in (True, False):
            keys = find(
                first.rhs, not first.adjoint_rhs, scaled=True, repeated=repeated, mean_axis=key_axis
            )
            values = find(second.rhs, second.adjoint_rhs, scaled=False, repeated=repeated)
            heads = {t.shape[-3:-2] for t in (first.rhs, second.rhs, second.output)}
            if keys.repeats == values.repeats and len(heads) == 1:
                break
        return [find(first.lhs, first.adjoint_lhs, scaled=True, repeated=False), keys, values]


def _in_int8_cache(
    operand: Operand, is_adjoint: bool, dataflow: OperatorGraph, *, are_keys: bool
) -> Operand:
    view = operand.source.view
    cache = find_int8_cache(view.adjoint() if is_adjoint else view, dataflow, are_keys=are_keys)
    return operand._replace(is_int8=True, cache=cache) if cache else operand


def match_attention(softmax: Operator, dataflow: OperatorGraph) -> AttentionParts | None:
    """Returns the attention around an operator, if that is its softmax."""
    if not isinstance(softmax, Softmax) or softmax.beta <= 0:
        return None
    nan_guard = _nan_guard(softmax.output, dataflow)
    probabilities = (nan_guard[-1] if nan_guard else softmax).output
    second = _float_matmul(dataflow.sole_consumer(probabilities))
    if second is None or second.lhs is not probabilities or second.adjoint_lhs:
        return None
    chain = _scoring(softmax.x, dataflow, _MAX_SCORING_STEPS) or []
    first = _float_matmul(next(iter(chain), None))
    return AttentionParts(first, chain[1:], softmax, nan_guard, second) if first else None


class FusedAttention(FusedOp):
    """Attention as one flash-attention kernel, which never stores the matrix of scores."""

    name = "FUSED_ATTENTION"

    def __init__(self, dataflow: OperatorGraph, parts: AttentionParts) -> None:
        first, scoring, softmax, nan_guard, second = parts
        self.zeroes_nans = bool(nan_guard)
        self.first, self.second, self.beta = first, second, softmax.beta
        self.scoring, self.first_key, self.last_key = _without_key_limits(scoring, dataflow)
        queries, keys, _ = self.qkv = parts.operands(dataflow)
        self.scale, self.repeats = queries.scale * keys.scale, keys.repeats
        if factor := _only_factor(self.scoring, first.output):
            self.scale, self.scoring = self.scale * factor, ()
        sources = [alias.tensor for x in self.qkv for alias in x.cache or [x.source]]
        self.result = dataflow.destination(second.output)
        inner = {op.output for op in (first, *scoring)}
        masks = [t for op in self.scoring for t in op.node.operands if t not in inner]
        inputs = [*sources, *masks, self.first_key, self.last_key]
        fused = [first, *scoring, *nan_guard, second, *self.result.steps]
        super().__init__(softmax, fused, inputs, (self.result.tensor,))

    def macs(self) -> Dim:
        return self.first.macs() + self.second.macs()

    @classmethod
    def fuse_at(cls, softmax: Operator, dataflow: OperatorGraph) -> None:
        if (parts := match_attention(softmax, dataflow)) and parts.shapes_fit:
            dataflow.fuse(cls(dataflow, parts))


def _only_factor(scoring: Sequence[Operator], products: Tensor) -> float | None:
    """Returns the positive number by which the products are multiplied, if that is all."""
    if len(scoring) != 1 or not isinstance(op := scoring[0], Mul) or activation_of(op):
        return None
    factor = (op.b if op.a is products else op.a).value
    if factor is None or factor.size != 1 or not 0 < factor.item() < inf:
        return None
    return float(factor.item())


def _float_matmul(op: Operator | None) -> BatchMatMul | None:
    return op if isinstance(op, BatchMatMul) and op.arithmetic is Arithmetic.FLOAT else None


def _nan_guard(probabilities: Tensor, dataflow: OperatorGraph) -> list[Operator]:
    """Returns the operators that replace NaNs by zeros, if nothing else reads the probabilities.

    PyTorch exports them after each softmax, for queries whose keys are all masked.
    """
    consumers = set(dataflow.consumers(probabilities))
    for select in consumers:
        for found in find_matches(dataflow, _NAN_GUARD, select):
            tests = [found.operators[name] for name in ("test", "negation") if name in found]
            is_private = consumers == {tests[0], select} and not dataflow.is_output(probabilities)
            if found["p"] is probabilities and is_private and dataflow.is_available(select):
                return [*tests, select]
    return []


def _scoring(scores: Tensor, dataflow: OperatorGraph, max_steps: int) -> list[Operator] | None:
    """Returns a matmul and up to `max_steps` elementwise operators that lead to the scores."""
    op = dataflow.producer(scores)
    if op is None or not dataflow.has_one_use(scores) or scores.dtype is not DType.FLOAT32:
        return None
    if _float_matmul(op):
        return [op]
    if not max_steps or not has_expression(op):
        return None
    # The operand of the scores' own shape comes first, if that is known.
    operands = sorted(op.node.operands, key=lambda tensor: tensor.shape != scores.shape)
    earlier = next(filter(None, (_scoring(t, dataflow, max_steps - 1) for t in operands)), None)
    return [*earlier, op] if earlier else None


def _without_key_limits(
    scoring: Sequence[Operator], dataflow: OperatorGraph
) -> tuple[Sequence[Operator], Tensor | None, Tensor | None]:
    """Takes a causal mask and a sliding window's, in either order, from the end of the scoring.

    Returns the rest, and the tensors that hold each query's first and last visible key.
    """
    first = last = None
    while scoring:
        if not last and (limit := _key_limit(_CAUSAL_MASK, scoring[-1], dataflow)):
            last = limit
        elif not first and (limit := _key_limit(_WINDOW_MASK, scoring[-1], dataflow)):
            first = limit
        else:
            break
        scoring = scoring[:-1]
    return scoring, first, last


def _key_limit(mask: Pattern, op: Operator, dataflow: OperatorGraph) -> Tensor | None:
    """Returns each query's limit on the keys' positions, if the operator is such a mask."""
    found = next(find_matches(dataflow, mask, op), None)
    if found is None:
        return None
    keys, limit, fill = found["keys"], found["limit"], found["fill"]
    if fill.value is None or (fill.value != -inf).any():
        return None
    if keys.value is None or not keys.shape[-1:] == op.output.shape[-1:] == (keys.size,):
        return None
    is_column = limit.dtype is DType.INT32 and limit.shape[-1:] in ((), (1,))
    return limit if is_column and (keys.value == np.arange(keys.value.size)).all() else None


def _additive_mask(op: FusedAttention, context: LoweringContext) -> View | None:
    """Returns the mask that is added to the scores last, if it has a row for each of many queries.

    With dynamic lengths a causal mask is computed, so only its values can tell what it hides.
    """
    last = op.scoring[-1] if op.scoring and not (op.first_key or op.last_key) else None
    matrix = op.first.output.shape[-2:]
    if not isinstance(last, Add) or activation_of(last) or is_static(matrix[:1]):
        return None
    # If an earlier mask hides all the keys that this one shows, its hidden keys get weight.
    inner = {step.output for step in (op.first, *op.scoring)}
    earlier = [t for step in op.scoring[:-1] for t in step.node.operands if t not in inner]
    if any(tensor.shape[-1:] not in ((), (1,)) for tensor in earlier):
        return None
    scores = (op.scoring[-2] if len(op.scoring) > 1 else op.first).output
    mask = last.b if last.a is scores else last.a
    return context.view(mask) if mask is not scores and mask.shape[-2:] == matrix else None


@lowers(FusedAttention)
def attention(op: FusedAttention, context: LoweringContext) -> list[Kernel]:
    score: Expression = RESULT
    beta, before = op.beta, op.first.output
    if not op.scoring:
        beta *= op.scale
    elif op.scale != 1:
        score = multiply(score, View.constant(np.array(op.scale, np.float32)))
    for step in op.scoring:
        operands = (score if t is before else context.view(t) for t in step.node.operands)
        score, before = EXPRESSIONS[step.name].express(step, *operands), step.output
    scoring = Scoring(
        score,
        KeyLimits(*(context.view(t) if t else None for t in (op.first_key, op.last_key))),
        _additive_mask(op, context) if beta >= 1 else None,
        beta,
        op.zeroes_nans,
    )

    def rows(operand: Operand, is_adjoint: bool) -> View:
        view = operand.source.at(context)
        return view.adjoint() if is_adjoint else view

    def int8_rows(operand: Operand, is_adjoint: bool, *, are_keys: bool) -> Int8Rows:
        if operand.cache:
            return operand.cache.at(context)
        floats = rows(operand, is_adjoint)
        stored, quantizing = quantize_rows(floats, are_keys=are_keys, centered=operand.is_centered)
        kernels.extend(quantizing)
        return stored

    kernels: list[Kernel] = []
    queries, keys, values = op.qkv
    of_keys, of_values = (keys, not op.first.adjoint_rhs), (values, op.second.adjoint_rhs)
    keys_and_values = (
        (int8_rows(*of_keys, are_keys=True), int8_rows(*of_values, are_keys=False))
        if keys.is_int8
        else (rows(*of_keys), rows(*of_values))
    )
    return kernels + flash_attention(
        context.target,
        rows(queries, op.first.adjoint_lhs),
        keys_and_values,
        op.first.output.shape[-1],
        op.result.at(context),
        scoring,
        op.repeats,
    )
