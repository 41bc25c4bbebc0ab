"""Fuses decomposed attention (matmul, elementwise scoring, softmax, matmul) into one kernel."""

from collections.abc import Sequence
from math import inf

import numpy as np

from roundel.compiler.patterns.attention_operands import find_operand
from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.arithmetic.formulas import multiply
from roundel.kernels.attention import fused_attention
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import EXPRESSIONS, LoweringContext, lowers
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add
from roundel.ops.math.logic import Equal, GreaterEqual, LessEqual, LogicalNot, NotEqual, SelectV2
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.softmax import Softmax
from roundel.ops.nn.weighted import Arithmetic
from roundel.passes.engine.matcher import Const, Op, Var, activation_of, find_matches

_MOST_SCORING_STEPS = 6
#: SELECT_V2(key position <= last visible position, scores, fill)
_CAUSAL_MASK = Op(
    SelectV2.name,
    Op(LessEqual, Const("keys"), Var("last_visible"), shared=True, plain_float=False)
    | Op(GreaterEqual, Var("last_visible"), Const("keys"), shared=True, plain_float=False),
    Var(),
    Const("fill"),
)
_P, _ZERO = Var("p"), Const(value=0)
_IS_NUMBER = Op(Equal, _P, _P, name="test", plain_float=False)
_IS_NAN = Op(NotEqual, _P, _P, name="test", plain_float=False) | Op(
    LogicalNot, _IS_NUMBER, name="negation", plain_float=False
)
_NAN_GUARD = Op(SelectV2.name, _IS_NUMBER, _P, _ZERO) | Op(SelectV2.name, _IS_NAN, _ZERO, _P)


class FusedAttention(FusedOp):
    name = "FUSED_ATTENTION"

    def __init__(
        self,
        dataflow: OperatorGraph,
        first: BatchMatMul,
        scoring: Sequence[Operator],
        softmax: Softmax,
        nan_guard: Sequence[Operator],
        second: BatchMatMul,
    ) -> None:
        self.zeroes_nans = bool(nan_guard)
        self.first, self.second, self.beta = first, second, softmax.beta
        self.causal_limit = _last_visible_keys(scoring[-1], dataflow) if scoring else None
        self.scoring = scoring[:-1] if self.causal_limit else scoring
        queries = find_operand(first.lhs, dataflow, scaled=True, repeated=False)
        # Heads are read without their repeats only if the keys and the values agree on those.
        for repeated in (True, False):
            keys = find_operand(first.rhs, dataflow, scaled=True, repeated=repeated)
            values = find_operand(second.rhs, dataflow, scaled=False, repeated=repeated)
            heads = {t.shape[-3:-2] for t in (first.rhs, second.rhs, second.output)}
            if keys.repeats == values.repeats and len(heads) == 1:
                break
        self.scale, self.repeats = queries.scale * keys.scale, keys.repeats
        self.sources = [operand.source for operand in (queries, keys, values)]
        self.result = dataflow.destination(second.output)
        inner = {op.output for op in (first, *scoring)}
        masks = [t for op in self.scoring for t in op.node.operands if t not in inner]
        inputs = [*(source.tensor for source in self.sources), *masks, self.causal_limit]
        parts = [first, *scoring, *nan_guard, second, *self.result.steps]
        super().__init__(softmax, parts, inputs, (self.result.tensor,))

    def macs(self) -> Dim:
        return self.first.macs() + self.second.macs()

    @classmethod
    def fuse_at(cls, softmax: Operator, dataflow: OperatorGraph) -> None:
        if not isinstance(softmax, Softmax) or softmax.beta <= 0:
            return
        nan_guard = _nan_guard(softmax.output, dataflow)
        probabilities = (nan_guard[-1] if nan_guard else softmax).output
        second = _float_matmul(dataflow.sole_consumer(probabilities))
        if second is None or second.lhs is not probabilities or second.adjoint_lhs:
            return
        chain = _scoring(softmax.x, dataflow, _MOST_SCORING_STEPS) or []
        first = _float_matmul(next(iter(chain), None))
        if first is None or first.output.shape[:-1] != second.output.shape[:-1]:
            return
        shapes = first.output.shape, first.lhs_matrix, second.output.shape
        dims_agree = first.output.shape[-1] == second.rhs_matrix[0]
        dims_agree &= first.lhs_matrix[1] == first.rhs_matrix[0]
        is_empty = any(0 in shape for shape in shapes)
        if dims_agree and not is_empty and is_static(shape[-1] for shape in shapes[1:]):
            dataflow.fuse(cls(dataflow, first, chain[1:], softmax, nan_guard, second))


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
            is_free = dataflow.is_available(select) and select.output.shape == probabilities.shape
            if found["p"] is probabilities and is_private and is_free:
                return [*tests, select]
    return []


def _scoring(scores: Tensor, dataflow: OperatorGraph, most: int) -> list[Operator] | None:
    """Returns a matmul and the chain of at most `most` elementwise operators up to the scores."""
    op = dataflow.producer(scores)
    if op is None or not dataflow.has_one_use(scores) or scores.dtype is not DType.FLOAT32:
        return None
    if _float_matmul(op):
        return [op]
    if not most or op.name not in EXPRESSIONS or not EXPRESSIONS[op.name].applies(op):
        return None
    alike = (tensor for tensor in op.node.operands if tensor.shape == scores.shape)
    earlier = next(filter(None, (_scoring(t, dataflow, most - 1) for t in alike)), None)
    return earlier and [*earlier, op]


def _last_visible_keys(op: Operator, dataflow: OperatorGraph) -> Tensor | None:
    """Returns each query's last visible key position, if the operator is a causal mask."""
    found = next(find_matches(dataflow, _CAUSAL_MASK, op), None)
    if found is None:
        return None
    keys, causal_limit, fill = found["keys"], found["last_visible"], found["fill"]
    if fill.value is None or (fill.value != -inf).any():
        return None
    if keys.value is None or not keys.shape[-1:] == op.output.shape[-1:] == (keys.size,):
        return None
    is_column = causal_limit.dtype is DType.INT32 and causal_limit.shape[-1:] in ((), (1,))
    return causal_limit if is_column and (keys.value == np.arange(keys.value.size)).all() else None


def _additive_mask(op: FusedAttention, context: LoweringContext) -> View | None:
    """Returns the mask that is added to the scores last, if it has a row for each of many queries.

    With dynamic lengths a causal mask is computed, so only its values can tell what it hides.
    """
    last = op.scoring[-1] if op.scoring and not op.causal_limit else None
    matrix = op.first.output.shape[-2:]
    if not isinstance(last, Add) or activation_of(last) or is_static(matrix[:1]):
        return None
    scores = (op.scoring[-2] if len(op.scoring) > 1 else op.first).output
    mask = last.b if last.a is scores else last.a
    return context.view(mask) if mask is not scores and mask.shape[-2:] == matrix else None


@lowers(FusedAttention)
def attention(op: FusedAttention, context: LoweringContext) -> list[Kernel]:
    queries, keys, values = (source.at(context) for source in op.sources)
    score: Expression = RESULT
    beta, before = op.beta, op.first.output
    if not op.scoring:
        beta *= op.scale
    elif op.scale != 1:
        score = multiply(score, View.constant(np.array(op.scale, np.float32)))
    for step in op.scoring:
        operands = (score if t is before else context.view(t) for t in step.node.operands)
        score, before = EXPRESSIONS[step.name].express(step, *operands), step.output
    return fused_attention(
        context.target,
        queries.adjoint() if op.first.adjoint_lhs else queries,
        keys if op.first.adjoint_rhs else keys.adjoint(),
        values.adjoint() if op.second.adjoint_rhs else values,
        op.result.at(context),
        score=score,
        causal_limit=context.view(op.causal_limit) if op.causal_limit else None,
        beta=beta,
        repeats=op.repeats,
        additive_mask=_additive_mask(op, context) if beta >= 1 else None,
        zeroes_nans=op.zeroes_nans,
    )
