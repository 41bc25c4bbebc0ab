"""Adds data movement operators, which only copy elements."""

from math import prod

import numpy as np

from fuzz.differential.generator import GraphGenerator, require
from fuzz.differential.steps.layers import ints, some_axes, static_dim
from fuzz.differential.steps.registry import StepKind, step
from roundel.ir import DType, Tensor


@step(StepKind.MOVEMENT, 2)
def transpose(g: GraphGenerator, x: Tensor) -> Tensor:
    order = g.rng.permutation(x.rank).tolist()
    if x.rank == 4:
        order = g.pick(order, [0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3])
    return g.add("TRANSPOSE", x, ints(*order))


@step(StepKind.MOVEMENT, 2.5)
def reshape(g: GraphGenerator, x: Tensor) -> Tensor:
    if g.chance(0.15):
        return g.add("EXPAND_DIMS", x, np.array(g.between(0, x.rank), np.int32))
    if 1 in x.shape and g.chance(0.15):
        return g.add("SQUEEZE", x, squeeze_dims=(x.shape.index(1),))
    if g.chance(0.3):
        other = g.any_that(lambda t: t.size == x.size)
        return g.add("RESHAPE", x, g.add("SHAPE", other, dtype=DType.INT32))
    left, shape = prod(dim for dim in x.shape if isinstance(dim, int)), []
    require(left)
    if g.chance(0.5):
        shape, left = [static_dim(x, -1)], left // static_dim(x, -1)
    for _ in range(g.pick(0, 1, 2, 3, 3) - len(shape)):
        shape.insert(0, g.pick(*(n for n in range(1, min(left, 70) + 1) if left % n == 0)))
        left //= shape[0]
    return g.add("RESHAPE", x, ints(-1, *shape))


@step(StepKind.MOVEMENT, 2)
def join(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = g.pick(x.rank - 1, g.between(0, x.rank - 1))

    def rest(t: Tensor) -> object:
        return t.dtype, t.is_quantized, t.rank, t.shape[:axis], t.shape[axis + 1 :]

    if g.chance(0.15):
        return g.add("PACK", x, g.twin(x), axis=axis, values_count=2)
    parts = [x, *(g.any_that(lambda t: rest(t) == rest(x)) for _ in range(g.pick(1, 1, 2)))]
    return g.add("CONCATENATION", *parts[:: g.pick(1, -1)], axis=axis)


@step(StepKind.MOVEMENT)
def split(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = g.between(0, x.rank - 1)
    size, place = static_dim(x, axis), np.array(axis, np.int32)
    if size <= 3 and g.chance(0.5):
        parts = g.add_all("UNPACK", [x], size, axis=axis, num=size)
    elif size % 2 == 0 and g.chance(0.7):
        parts = g.add_all("SPLIT", [place, x], 2, num_splits=2)
    else:
        parts = g.add_all("SPLIT_V", [x, ints(g.between(1, size - 1), -1), place], 2, num_splits=2)
    return g.pick(*parts)


@step(StepKind.MOVEMENT, 1.5)
def crop(g: GraphGenerator, x: Tensor) -> Tensor:
    begin, size, strides = [0] * x.rank, [-1] * x.rank, [1] * x.rank
    for axis in (axes := some_axes(g, x)):
        whole = static_dim(x, axis)
        begin[axis], strides[axis] = g.between(0, whole // 2), g.pick(1, 1, 2, -1)
        size[axis] = g.between((whole - begin[axis] + 1) // 2, whole - begin[axis])
    if g.chance(0.5):
        return g.add("SLICE", x, ints(*begin), ints(*size))
    mask = sum(1 << axis for axis in range(x.rank) if axis not in axes or strides[axis] < 0)
    bounds = ints(*begin), ints(*np.add(begin, size)), ints(*strides)
    return g.add("STRIDED_SLICE", x, *bounds, begin_mask=mask, end_mask=mask)


@step(StepKind.MOVEMENT, 1.2)
def pad(g: GraphGenerator, x: Tensor) -> Tensor:
    pads, axes = np.zeros((x.rank, 2), np.int32), some_axes(g, x)
    pads[axes] = g.rng.integers(0, 3, (len(axes), 2))
    if g.chance(0.25):
        return g.add("MIRROR_PAD", x, pads, mode=g.pick(0, 1))
    if g.chance(0.4):
        return g.add("PADV2", x, pads, g.constant(g.pick(0, -1, 2), x, same_scale=True))
    return g.add("PAD", x, pads)


@step(StepKind.MOVEMENT, 1.2)
def rearrangement(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = g.between(0, x.rank - 1)
    op = g.pick("TILE", "REVERSE_V2", "GATHER", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "BROADCAST_TO")
    if op == "TILE":
        return g.add(op, x, ints(*(2 if other == axis else 1 for other in range(x.rank))))
    if op == "REVERSE_V2":
        return g.add(op, x, ints(axis))
    if op == "GATHER":
        size = static_dim(x, axis)
        places = g.pick(g.rng.integers(0, size, size), np.arange(size // 2, size))
        return g.add(op, x, ints(*places), axis=axis)
    if op == "BROADCAST_TO":
        return g.add(op, x, ints(*(max(static_dim(x, other), 2) for other in range(x.rank))))
    return g.add(op, x, block_size=2)


@step(StepKind.MOVEMENT, 0.5)
def overwrite(g: GraphGenerator, x: Tensor) -> Tensor:
    size = [g.pick(n, g.between(1, n)) for n in (static_dim(x, axis) for axis in range(x.rank))]
    patch = g.add("SLICE", g.twin(x), ints(*[0] * x.rank), ints(*size))
    start = ints(*g.rng.integers(0, 4, x.rank)) if g.depth else g.input(DType.INT32, [x.rank])
    return g.add("DYNAMIC_UPDATE_SLICE", x, patch, start)


@step(StepKind.MOVEMENT, 0.2)
def filtering(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a data-dependent dimension."""
    require(not g.depth and x.rank)
    is_chosen = g.add("GREATER", x, g.constant(0, x), dtype=DType.BOOL)
    return g.add("GATHER_ND", x, g.add("WHERE", is_chosen, dtype=DType.INT64))
