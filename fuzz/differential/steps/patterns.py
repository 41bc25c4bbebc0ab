"""Adds the patterns that the passes and the compiler match, and near misses of them."""

import numpy as np

from fuzz.differential.generator import F32, GraphGenerator, require
from fuzz.differential.steps.elementwise import arithmetic, broadcast_operand, unary
from fuzz.differential.steps.layers import (
    convolution,
    dense,
    depthwise,
    ints,
    is_real,
    parameters,
    pool,
    some_axes,
    static_dim,
)
from fuzz.differential.steps.movement import join, pad, reshape
from fuzz.differential.steps.registry import StepKind, step
from roundel.ir import DType, Tensor


@step(StepKind.PATTERN, 2)
def attention(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank == 3)
    heads, width = g.pick(1, 2, 3), g.pick(1, 4, 8, 16, 17)

    def by_head(source: Tensor) -> Tensor:
        operands = parameters(g, source, [heads * width, static_dim(source, 2)], plain=True)
        y = g.add("FULLY_CONNECTED", source, *operands, keep_num_dims=True)
        leading = (dim if isinstance(dim, int) else -1 for dim in y.shape[:2])
        y = g.add("RESHAPE", y, ints(*leading, heads, width))
        return g.add("TRANSPOSE", y, ints(0, 2, 1, 3))

    memory = g.twin(x) if g.chance(0.3) else x
    queries, keys = by_head(x), by_head(memory)
    values = keys if g.chance(0.2) else by_head(memory)
    is_adjoint = g.chance(0.5)
    if not is_adjoint:
        keys = g.add("TRANSPOSE", keys, ints(0, 1, 3, 2))
    scores = g.add("BATCH_MATMUL", queries, keys, adjoint_rhs=is_adjoint)
    scores = g.add("MUL", scores, g.constant(2 / g.magnitude(scores), scores))
    if g.chance(0.8):
        scores = g.pick(_masked, _masked, arithmetic, unary)(g, scores)
    y = g.add("BATCH_MATMUL", g.add("SOFTMAX", scores, beta=g.pick(1.0, 1.0, 0.5)), values)
    y = g.add("TRANSPOSE", y, ints(0, 2, 1, 3))
    leading = (dim if isinstance(dim, int) else -1 for dim in y.shape[:2])
    return g.add("RESHAPE", y, ints(*leading, heads * width))


def _masked(g: GraphGenerator, scores: Tensor) -> Tensor:
    count = static_dim(scores, -1)
    if scores.dtype is not F32 or g.chance(0.4):
        hidden = g.pick(-np.inf, -1e3) if scores.dtype is F32 else -20
        return g.add("ADD", scores, g.constant(np.triu(np.full((count, count), hidden), 1), scores))
    causal_limit = Tensor.constant(g.name(), ints(*np.arange(count)[:, None] + g.pick(0, 0, 2, -1)))
    if not g.depth and g.chance(0.7):
        causal_limit = g.add("FLOOR_MOD", g.input(DType.INT32, [count, 1]), ints(count + 2))
    is_seen = g.add("GREATER_EQUAL", causal_limit, ints(*range(count)), dtype=DType.BOOL)
    return g.add("SELECT_V2", is_seen, scores, g.constant(-np.inf, scores), dtype=F32)


@step(StepKind.PATTERN, 1.5)
def decomposed_norm(g: GraphGenerator, x: Tensor) -> Tensor:
    require(is_real(x))
    axes = ints(*g.pick([-1], [-1], [1, 2], some_axes(g, x)))
    if g.chance(0.5):
        x = g.add("SUB", x, g.add("MEAN", x, axes, keep_dims=True))
    squares = g.add("MUL", x, x) if g.chance(0.5) else g.add("SQUARE", x)
    size = g.add(g.pick("MEAN", "MEAN", "SUM"), squares, axes, keep_dims=True)
    size = g.add(g.pick("ADD", "ADD", "MAXIMUM"), size, g.constant(g.pick(0.1, 1e-5), x))
    if g.chance(0.5):
        return g.add("MUL", x, g.add("RSQRT", size))
    return g.add("DIV", x, g.add("SQRT", size))


@step(StepKind.PATTERN)
def decomposed_activation(g: GraphGenerator, x: Tensor) -> Tensor:
    require(is_real(x))
    if g.chance(0.3):
        ramp = g.add("RELU6", g.add("ADD", x, g.constant(g.pick(3, 3, 2), x)))
        return g.add("MUL", g.add("MUL", x, ramp), g.constant(1 / 6, x))
    if g.chance(0.4):
        y = g.add("MINIMUM", x, g.constant(g.pick(6, 6, 1), x, same_scale=True))
        return g.add("MAXIMUM", y, g.constant(g.pick(0, 0, -1), y, same_scale=True))
    if g.chance(0.3):
        negative = g.add("MUL", g.add("SUB", x, g.add("ABS", x)), broadcast_operand(g, x))
        return g.add("ADD", g.add("RELU", x), g.add("MUL", negative, g.constant(0.5, x)))
    axis = ints(g.pick(-1, -1, 0))
    powers = g.add("EXP", g.add("SUB", x, g.add("REDUCE_MAX", x, axis, keep_dims=True)))
    return g.add("DIV", powers, g.add("SUM", powers, axis, keep_dims=True))


@step(StepKind.PATTERN, 2)
def layer_with_epilogue(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a layer and elementwise operators, which fold into its weights or its epilogue."""
    x = g.pick(convolution, depthwise, dense)(g, x) if x.rank == 4 else dense(g, x)
    for _ in range(g.pick(1, 2, 3, 8)):
        with g.attempt():
            x = g.pick(*[arithmetic] * 5, unary, unary, reshape)(g, x)
    return x


@step(StepKind.PATTERN, 1.5)
def between_transposes(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds operators between inverse transposes, as in a model converted from NCHW."""
    require(x.rank >= 2)
    order = [0, 3, 1, 2] if x.rank == 4 and g.chance(0.7) else g.rng.permutation(x.rank).tolist()
    y = g.add("TRANSPOSE", x, ints(*order))
    for _ in range(g.between(1, 3)):
        y = g.pick(arithmetic, arithmetic, unary, join, pad, decomposed_norm)(g, y)
    return g.add("TRANSPOSE", y, ints(*np.argsort(order)))


@step(StepKind.PATTERN, 1.5)
def branches(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds several layers that read one tensor, each with its own padding."""
    layers = (convolution, convolution, depthwise, pool) if x.rank == 4 else (dense,)
    ends = [g.pick(*layers)(g, x) for _ in range(g.between(2, 3))]
    ends = [end for end in ends if end.shape[:-1] == ends[0].shape[:-1]]
    if len(ends) > 1 and ends[0].shape == ends[1].shape:
        return g.add("ADD", *ends[:2])
    return g.add("CONCATENATION", *ends, axis=-1)
