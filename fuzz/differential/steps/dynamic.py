"""Adds steps whose shapes are computed at run time, from other shapes or from data."""

from collections.abc import Collection, Mapping

import numpy as np

from fuzz.differential.generator import F32, GraphGenerator, require
from fuzz.differential.steps.layers import ints, parameters, static_dim
from fuzz.differential.steps.registry import StepKind, step
from roundel.ir import DType, Symbol, Tensor
from roundel.ir.dims import free_symbols, is_static, size_hint
from roundel.ops import make_node

I32 = DType.INT32
_TO_THE_END = 2**31 - 1


def dynamic_axis(g: GraphGenerator, x: Tensor) -> int:
    """Picks an axis, usually one whose size varies."""
    varying = [axis for axis, dim in enumerate(x.shape) if not is_static([dim])]
    return g.pick(*varying) if varying and g.chance(0.9) else g.between(0, x.rank - 1)


def _size_of(g: GraphGenerator, x: Tensor, axis: int) -> Tensor:
    """Returns a vector that holds the size of one axis."""
    shape = g.add("SHAPE", x, dtype=I32)
    if g.chance(0.5):
        return g.add("GATHER", shape, ints(axis))
    return g.add("STRIDED_SLICE", shape, ints(axis), ints(axis + 1), ints(1))


def _up_to(g: GraphGenerator, size: Tensor) -> Tensor:
    """Returns a number that is usually from 0 to `size`, and follows from it or from data."""
    if not g.depth and g.chance(0.3):
        return g.add("FLOOR_MOD", g.input(I32, [1]), g.add("ADD", size, ints(1)))
    op = g.pick("SUB", "FLOOR_DIV", "DIV", "FLOOR_MOD", "MINIMUM")
    return g.add(op, size, ints(g.between(1, 4)))


def _vector(g: GraphGenerator, others: list[int], entries: Mapping[int, Tensor]) -> Tensor:
    parts = (entries.get(n) or Tensor.constant(g.name(), ints(k)) for n, k in enumerate(others))
    return g.add("CONCATENATION", *parts, axis=0)


def _shape_with(g: GraphGenerator, x: Tensor, entries: Mapping[int, Tensor]) -> Tensor:
    sizes = (entries.get(axis) or _size_of(g, x, axis) for axis in range(x.rank))
    return g.add("CONCATENATION", *sizes, axis=0)


def _like(g: GraphGenerator, y: Tensor, x: Tensor, changed: Collection[int]) -> Tensor:
    """Declares that only some axes of the last result differ from those of `x`."""
    return g.declare(y, [(y if n in changed else x).shape[n] for n in range(x.rank)])


@step(StepKind.DYNAMIC, 2)
def constant_slice(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = dynamic_axis(g, x)
    begin, end, strides = [0] * x.rank, [_TO_THE_END] * x.rank, [1] * x.rank
    strides[axis] = stride = g.pick(1, 1, 1, 2, 3, -1, -2)
    near, far = g.pick(0, 0, 1, 2, -1, -3), g.pick(_TO_THE_END, _TO_THE_END, -1, -2, 1, 5, 16)
    begin[axis], end[axis] = (near, far) if stride > 0 else (-1 - near, -1 - far)
    shrunk = 1 << axis if g.chance(0.15) else 0
    bounds = ints(*begin), ints(*end), ints(*strides)
    return g.add("STRIDED_SLICE", x, *bounds, shrink_axis_mask=shrunk)


@step(StepKind.DYNAMIC, 3)
def computed_slice(g: GraphGenerator, x: Tensor) -> Tensor:
    axis, zeros = dynamic_axis(g, x), [0] * x.rank
    bound = _up_to(g, _size_of(g, x, axis))
    if g.chance(0.3):
        at_start = g.chance(0.5)
        begin = _vector(g, zeros, {axis: bound} if at_start else {})
        size = _vector(g, [-1] * x.rank, {} if at_start else {axis: bound})
        return _like(g, g.add("SLICE", x, begin, size), x, [axis])
    if g.chance(0.3):
        bound = g.add("SUB", Tensor.constant(g.name(), ints(0)), bound)
    elif not g.depth and g.chance(0.15):
        bound = g.input(I32, [1])
    strides = [g.pick(1, 1, 2, -1) if other == axis else 1 for other in range(x.rank)]
    bounds, all_axes = _vector(g, zeros, {axis: bound}), (1 << x.rank) - 1
    masks = [all_axes, all_axes & ~(1 << axis)][:: g.pick(1, -1)]
    options = dict(zip(("begin_mask", "end_mask"), masks, strict=True))
    (y,) = g.add_all("STRIDED_SLICE", [x, bounds, bounds, ints(*strides)], 1, None, None, **options)
    return _like(g, y, x, [axis])


@step(StepKind.DYNAMIC, 1.5)
def computed_pad(g: GraphGenerator, x: Tensor) -> Tensor:
    """Pads an axis to a multiple of a window, as Swin does, or by some other amount."""
    axis = dynamic_axis(g, x)
    size = _size_of(g, x, axis)
    negated = g.add("MUL", size, ints(-1))
    amount = g.pick(g.add("FLOOR_MOD", negated, ints(g.pick(2, 4, 7))), _up_to(g, size))
    pads = _vector(g, [0] * 2 * x.rank, {2 * axis + g.between(0, 1): amount})
    op = g.pick("PAD", "PAD", "MIRROR_PAD")
    return _like(g, g.add(op, x, g.add("RESHAPE", pads, ints(x.rank, 2))), x, [axis])


@step(StepKind.DYNAMIC, 2)
def computed_reshape(g: GraphGenerator, x: Tensor) -> Tensor:
    """Merges two axes, or splits one into windows, which not every size allows."""
    axis = dynamic_axis(g, x)
    sizes = [_size_of(g, x, other) for other in range(x.rank)]
    rest = Tensor.constant(g.name(), ints(-1))
    if axis + 1 < x.rank and g.chance(0.6):
        merged = g.pick(rest, g.add("MUL", *sizes[axis : axis + 2]))
        sizes[axis : axis + 2], kept = [merged], x.shape[axis + 2 :]
    else:
        window = Tensor.constant(g.name(), ints(g.pick(1, 2, 2, 3)))
        sizes[axis : axis + 1] = g.pick(rest, g.add("FLOOR_DIV", sizes[axis], window)), window
        kept = x.shape[axis + 1 :]
    if axis and g.chance(0.15):
        sizes[0] = Tensor.constant(g.name(), ints(0))
    shape = g.add("CONCATENATION", *sizes, axis=0)
    if not g.depth and g.chance(0.1):
        # Adding zeros that come from data hides every entry from the compiler.
        shape = g.add("ADD", shape, g.add("FLOOR_MOD", g.input(I32, [1]), ints(1)))
    y = g.add("RESHAPE", x, shape)
    return g.declare(y, [*x.shape[:axis], *y.shape[axis : y.rank - len(kept)], *kept])


@step(StepKind.DYNAMIC, 1.5)
def positions(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a range, or the first rows of a table, along an axis. The table may be too short."""
    require(x.dtype is F32)
    axis = dynamic_axis(g, x)
    size, rows = _size_of(g, x, axis), size_hint(x.shape[axis]) + g.pick(0, 3, 30)
    table = g.constant(g.rng.normal(size=rows), x)
    if g.chance(0.4):
        column = g.add("SLICE", table, ints(0), size)
    else:
        ends = np.array(0, np.int32), g.add("SQUEEZE", size), np.array(1, np.int32)
        numbers = g.add("RANGE", *ends)
        is_cast = g.chance(0.5)
        column = g.add("CAST", numbers, dtype=F32) if is_cast else g.add("GATHER", table, numbers)
    column = g.add("RESHAPE", column, ints(-1, *[1] * (x.rank - 1 - axis)))
    return _like(g, g.add("ADD", x, column), x, [])


@step(StepKind.DYNAMIC, 1.5)
def computed_repeat(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = dynamic_axis(g, x)
    size = _size_of(g, x, axis)
    if g.chance(0.3):
        times = g.add("MINIMUM", _up_to(g, size), ints(3))
        return _like(g, g.add("TILE", x, _vector(g, [1] * x.rank, {axis: times})), x, [axis])
    shape, value = _shape_with(g, x, {axis: _up_to(g, size)}), g.constant(1, x, same_scale=True)
    if g.chance(0.5):
        block = g.add("BROADCAST_TO", value, shape)
    else:
        block = g.add("FILL", shape, value, dtype=x.dtype, quantization=x.quantization)
    block = _like(g, block, x, [axis])
    return g.add("CONCATENATION", *[x, block][:: g.pick(1, -1)], axis=axis)


@step(StepKind.DYNAMIC)
def dynamic_split(g: GraphGenerator, x: Tensor) -> Tensor:
    axis = dynamic_axis(g, x)
    place = np.array(axis, np.int32)
    if g.chance(0.3):
        return g.pick(*g.add_all("SPLIT", [place, x], 2, num_splits=2))
    sizes = _vector(g, [1, -1], {0: _up_to(g, _size_of(g, x, axis))} if g.chance(0.7) else {})
    return _like(g, g.pick(*g.add_all("SPLIT_V", [x, sizes, place], 2, num_splits=2)), x, [axis])


@step(StepKind.DYNAMIC, 0.5)
def computed_ranking(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank and x.dtype is F32)
    size = _size_of(g, x, x.rank - 1)
    if g.chance(0.5):
        results = Tensor(g.name(), F32, ()), Tensor(g.name(), I32, ())
        values, _ = g.append(make_node("TOPK_V2", [x, _up_to(g, size)], *results))
        return _like(g, values, x, [x.rank - 1])
    best = g.add("ARG_MAX", x, np.array(-1, np.int32), dtype=I32, output_type=2)
    y = g.add("ONE_HOT", best, size, g.constant(1, x), g.constant(0, x), dtype=F32)
    return _like(g, y, x, [])


@step(StepKind.DYNAMIC, 1.5)
def computed_upsampling(g: GraphGenerator, x: Tensor) -> Tensor:
    require(x.rank == 4)
    sides = {axis: g.add("MUL", _size_of(g, x, axis), ints(2)) for axis in (1, 2)}
    if g.chance(0.4):
        taps, channels = g.pick(2, 3, 4), static_dim(x, 3)
        weights, bias = parameters(g, x, [channels, taps, taps, channels])
        operands = _shape_with(g, x, sides), weights, x, bias
        y = g.add("TRANSPOSE_CONV", *operands, stride_h=2, stride_w=2, dtype=x.dtype)
        return _like(g, y, x, [1, 2])
    if g.chance(0.4):
        other = g.any_that(lambda t: t.rank == 4)
        sides = {axis: _size_of(g, other, axis) for axis in sides}
    size = g.add("CONCATENATION", *sides.values(), axis=0)
    op = g.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    return _like(g, g.add(op, x, size, half_pixel_centers=g.chance(0.5)), x, [1, 2])


@step(StepKind.DYNAMIC, 1.5)
def second_input(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds an input whose axes have names of their own, so that only guards tie them to `x`."""
    inputs = free_symbols(dim for tensor in g.inputs for dim in tensor.shape)
    require(not g.depth and inputs >= free_symbols(x.shape) != set())
    shape, axis = list(x.shape), dynamic_axis(g, x)
    is_joined = g.chance(0.5)
    for other, dim in enumerate(shape):
        if not is_static([dim]):
            symbol = Symbol(g.name(), size_hint(dim))
            shape[other] = symbol.dim
            if not is_joined or other != axis:
                g.ties[symbol] = dim
    y = g.input(x.dtype, shape, x.quantization)
    if is_joined:
        return _like(g, g.add("CONCATENATION", y, x, axis=axis), x, [axis])
    return _like(g, g.add(g.pick("ADD", "MUL", "MAXIMUM"), x, y), x, [])


@step(StepKind.DYNAMIC)
def chosen_rows(g: GraphGenerator, x: Tensor) -> Tensor:
    """Keeps the entries of an axis that the data picks."""
    require(x.rank and x.dtype is not DType.BOOL)
    axis = dynamic_axis(g, x)
    others = ints(*(other for other in range(x.rank) if other != axis))
    scores = g.add("REDUCE_MAX", x, others) if others.size else x
    require(g.value(scores).size)
    middle = Tensor.constant(g.name(), g.value(scores).min(keepdims=True), scores.quantization)
    places = g.add("WHERE", g.add("GREATER", scores, middle, dtype=DType.BOOL), dtype=DType.INT64)
    return g.add("GATHER", x, g.add("RESHAPE", places, ints(-1)), axis=axis)
