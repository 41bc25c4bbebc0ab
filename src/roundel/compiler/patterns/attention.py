"""Attention that is spelled out: a product, elementwise operators, a softmax and a product."""

from collections.abc import Sequence
from math import inf

import numpy as np

from roundel.compiler.patterns.use_def import FusedOp, Wiring
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import is_static
from roundel.kernels.attention import fused_attention
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import EXPRESSIONS, LoweringContext, lowers
from roundel.ops import Operator
from roundel.ops.math.logic import GreaterEqual, LessEqual, Select, SelectV2
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.softmax import Softmax
from roundel.ops.nn.weighted import Arithmetic

_MOST_SCORING_STEPS = 6


class SpelledAttention(FusedOp):
    name = "FUSED_ATTENTION"

    def __init__(
        self,
        wiring: Wiring,
        first: BatchMatMul,
        scoring: Sequence[Operator],
        softmax: Softmax,
        second: BatchMatMul,
    ) -> None:
        self.first, self.second, self.beta = first, second, softmax.beta
        self.causal_limit = _last_keys_seen(scoring[-1], wiring) if scoring else None
        self.scoring = scoring[:-1] if self.causal_limit else scoring
        self.sources = [wiring.source(tensor) for tensor in (first.lhs, first.rhs, second.rhs)]
        self.result = wiring.destination(second.output)
        inner = {op.output for op in (first, *scoring)}
        masks = [t for op in self.scoring for t in op.node.operands if t not in inner]
        inputs = [*(source.tensor for source in self.sources), *masks, self.causal_limit]
        super().__init__(
            softmax, [first, *scoring, second, *self.result.steps], inputs, (self.result.tensor,)
        )

    def macs(self) -> Dim:
        return self.first.macs() + self.second.macs()

    @classmethod
    def around(cls, softmax: Operator, wiring: Wiring) -> None:
        if not isinstance(softmax, Softmax) or softmax.beta <= 0:
            return
        second = _float_product(wiring.reader(softmax.output))
        if second is None or second.lhs is not softmax.output or second.adjoint_lhs:
            return
        chain = _scoring(softmax.x, wiring, _MOST_SCORING_STEPS) or []
        first = _float_product(next(iter(chain), None))
        if first is None or first.output.shape[:-1] != second.output.shape[:-1]:
            return
        shapes = first.output.shape, first.lhs_matrix, second.output.shape
        lengths_agree = first.output.shape[-1] == second.rhs_matrix[0]
        lengths_agree &= first.lhs_matrix[1] == first.rhs_matrix[0]
        is_empty = any(0 in shape for shape in shapes)
        if lengths_agree and not is_empty and is_static(shape[-1] for shape in shapes[1:]):
            wiring.adopt(cls(wiring, first, chain[1:], softmax, second))


def _float_product(op: Operator | None) -> BatchMatMul | None:
    return op if isinstance(op, BatchMatMul) and op.arithmetic is Arithmetic.FLOAT else None


def _scoring(scores: Tensor, wiring: Wiring, most: int) -> list[Operator] | None:
    """A product and the operators from there to the scores, if those are all elementwise."""
    op = wiring.maker(scores)
    if op is None or scores.dtype is not DType.FLOAT32:
        return None
    if _float_product(op):
        return [op]
    if not most or op.name not in EXPRESSIONS or not EXPRESSIONS[op.name].applies(op):
        return None
    alike = (tensor for tensor in op.node.operands if tensor.shape == scores.shape)
    earlier = next(filter(None, (_scoring(t, wiring, most - 1) for t in alike)), None)
    return earlier and [*earlier, op]


def _last_keys_seen(op: Operator, wiring: Wiring) -> Tensor | None:
    """The positions, if the operator gives minus infinity to each key that comes after them."""
    if not isinstance(op, SelectV2) or isinstance(op, Select):
        return None
    condition, _, hidden = op.node.operands
    test = wiring.maker(condition, private=False)
    if hidden.value is None or (hidden.value != -inf).any():
        return None
    if not isinstance(test, LessEqual | GreaterEqual):
        return None
    keys, causal_limit = test.node.operands[:: 1 if isinstance(test, LessEqual) else -1]
    if keys.value is None or not keys.shape[-1:] == op.output.shape[-1:] == (keys.size,):
        return None
    is_column = causal_limit.dtype is DType.INT32 and causal_limit.shape[-1:] in ((), (1,))
    return causal_limit if is_column and (keys.value == np.arange(keys.value.size)).all() else None


@lowers(SpelledAttention)
def attention(op: SpelledAttention, context: LoweringContext) -> list[Kernel]:
    queries, keys, values = (source.at(context) for source in op.sources)
    score: Expression = RESULT
    before = op.first.output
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
        beta=op.beta,
    )
