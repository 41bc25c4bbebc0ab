"""Lowers rotary position embedding (RoPE), and attention with its KV cache update."""

from collections.abc import Callable
from functools import partial
from math import inf, sqrt

import numpy as np

from roundel.ir import DType
from roundel.kernels.arithmetic.formulas import add, multiply, subtract
from roundel.kernels.arithmetic.requantize import Requantizer, parameters, scaled
from roundel.kernels.attention.plan import Scoring, flash_attention
from roundel.kernels.attention.visibility import KeyLimits
from roundel.kernels.control import Action
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, Formula
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.indexing.gather import Scatter
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.indexing import flat_indices
from roundel.kernels.map import Map
from roundel.kernels.recurrent.projection import RecurrentWeights
from roundel.kernels.reductions.softmax import FloatSoftmax
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Value, select
from roundel.lang.targets import Isa, Target
from roundel.ops.nn.attention import CACHE_BLOCK, Attention, Rope, RopeMode

#: From an entry, its partner, the sine, the cosine and the sine's sign, to the rotated entry.
_Rotation = Callable[[View, View, View, View, int], Expression]


def _in_floats(own: View, partner: View, sine: View, cosine: View, sign: int) -> Expression:
    return (add if sign > 0 else subtract)(multiply(own, cosine), multiply(partner, sine))


def _pairs(view: View, pairing: RopeMode) -> list[View]:
    """Returns a view of the first element of each rotated pair, and one of the second."""
    half, step = require_static(view.shape[-1]) // 2, view.strides[-1]
    apart, stride = (half * step, step) if pairing is RopeMode.GPT_NEOX else (step, 2 * step)
    shape, strides = (*view.shape[:-1], half), (*view.strides[:-1], stride)
    return [view.restrided(shape, strides, moved) for moved in (0, apart)]


def _rotate(pairing: RopeMode, rotation: _Rotation, *views: View) -> list[Kernel]:
    x, sines, cosines, output = (_pairs(view, pairing) for view in views)
    return assign(
        (output[0], rotation(x[0], x[1], sines[0], cosines[0], -1)),
        (output[1], rotation(x[1], x[0], sines[1], cosines[1], 1)),
    )


@lowers(Rope)
def rope(op: Rope, context: LoweringContext) -> list[Kernel]:
    def in_integers(own: View, partner: View, sine: View, cosine: View, sign: int) -> Expression:
        x_zero, sine_zero, cosine_zero = parameters(
            np.int32, *(tensor.zero_point for tensor in op.node.operands)
        )
        across = multiply(multiply(subtract(partner, x_zero), sign), subtract(sine, sine_zero))
        along = multiply(subtract(own, x_zero), subtract(cosine, cosine_zero))
        of_sines, of_cosines, whole = op.multipliers()
        sums = add(scaled(across, of_sines), scaled(along, of_cosines))
        return Requantizer(whole, op.output.zero_point, op.output.dtype.limits).of(sums)

    rotation: _Rotation = _in_floats if op.x.dtype is DType.FLOAT32 else in_integers
    return _rotate(op.mode, rotation, *map(context.view, (*op.node.operands, op.output)))


@Formula
def _causal_limit(_: Isa, position: Value) -> Value:
    """Returns the last row of the cache block that holds position + 1. The mask hides the rest."""
    return (position.to(I32) + 1) | (CACHE_BLOCK - 1)


@Formula
def _causal_mask(_: Isa, score: Value, position: Value, last: Value) -> Value:
    return select(position.splat(score.lanes) <= last, score, -inf)


def _flash_attention(
    target: Target, *views: View, score: Expression, causal_limit: View
) -> list[Kernel]:
    queries, keys, values, output = views
    scoring = Scoring(score, KeyLimits(last=causal_limit))
    return flash_attention(target, queries, (keys, values), keys.shape[-2], output, scoring)


def _strict_attention(
    target: Target, *views: View, score: Expression, causal_limit: View
) -> list[Kernel]:
    """Strict attention, as two matrix products around a softmax. See `flash_attention`."""
    queries, keys, values, output = views
    heads, group, _, width = queries.shape
    positions = require_static(keys.shape[2])
    scores, probabilities = (
        View.scratch(DType.FLOAT32, (heads, group, positions)) for _ in range(2)
    )
    numbers = View.constant(np.arange(positions, dtype=np.int32))
    masked = Epilogue.of(scores, _causal_mask(score, numbers, causal_limit))
    by_key, by_value = (GemmOperands(as_filters(m.at(0, 1))) for m in (keys, values.adjoint()))
    rows, matrix = queries.reshaped([heads, group, width]), [heads * group, positions]
    return [
        # A float product without a bias has no epilogue of its own, so the mask is all of it.
        *matmul(target, rows, by_key, lambda _: masked),
        FloatSoftmax(scores.reshaped(matrix), probabilities.reshaped(matrix), 1.0),
        *matmul(target, probabilities, by_value, partial(Epilogue.of, output.reshaped(rows.shape))),
    ]


@lowers(Attention)
def attention(op: Attention, context: LoweringContext) -> list[Action]:
    """Decodes one token: projects it, applies RoPE, updates the KV cache and attends."""
    weights, row = RecurrentWeights(context.target, context.view), (1, op.x.size)
    heads, width = op.keys.static_shape[2:]
    group = require_static(op.x.size) // (heads * width)
    x, output = (context.view(tensor).reshaped(row) for tensor in (op.x, op.output))
    # The queries and then the key, which are rotated together, and then the value.
    qkv = View.scratch(DType.FLOAT32, ((group + 2) * heads, width))
    queries = qkv.sliced(0, 0, group * heads)
    key_and_value = qkv.sliced(0, group * heads, 2 * heads)
    rotated, tables = qkv.sliced(0, 0, (group + 1) * heads), (op.sines, op.cosines)
    position = context.view(op.position).reshaped([1, 1])
    number, actions = flat_indices(position, (op.positions,), 0, op.fault)
    actions += weights.multiply(op.q_proj, x, queries.reshaped(row))
    actions += weights.multiply(op.kv_proj, x, key_and_value.reshaped([1, 2 * heads * width]))
    actions += _rotate(
        RopeMode.GPT_NEOX, _in_floats, rotated, *map(weights.vector, tables), rotated
    )
    # The KV cache update: the new key and value overwrite the row at this position.
    caches = [context.view(t).at(0).sliced(0, 0, op.positions) for t in (op.keys, op.values)]
    for n, cache in enumerate(caches):
        entries = key_and_value.sliced(0, n * heads, heads).reshaped([1, heads * width])
        actions.append(
            Scatter(entries, number, cache.reshaped([op.positions, heads * width]), None)
        )
    last, attended = View.scratch(DType.INT32, (1, 1)), View.scratch(DType.FLOAT32, row)
    by_head = heads, group, 1, width
    mask = weights.vector(op.mask).sliced(0, 0, op.positions)
    keys, values = (cache.transposed([1, 0, 2]).expanded(1) for cache in caches)
    actions.append(Map.of(Epilogue.of(last, _causal_limit(position))))
    actions += (_strict_attention if op.node.strict else _flash_attention)(
        context.target,
        queries.reshaped(by_head),
        keys,
        values,
        attended.reshaped(by_head),
        score=add(multiply(RESULT, 1 / sqrt(width)), mask),
        causal_limit=last,
    )
    actions += weights.multiply(op.o_proj, attended, output)
    return [*weights.setup, *actions]
