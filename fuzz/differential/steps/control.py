"""Adds control flow: branches, loops, calls and variables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.generator import GraphGenerator, require
from fuzz.differential.steps.dynamic import dynamic_axis
from fuzz.differential.steps.layers import ints
from fuzz.differential.steps.movement import overwrite
from fuzz.differential.steps.registry import StepKind, StepWeights, grow, step
from roundel.ir import DType, Shape, Symbol, Tensor
from roundel.ir.dims import is_static
from roundel.ops import make_node

_DEEPEST = 2
#: Most of these keep a tensor's shape, so that their results can be handed back.
_BODY_WEIGHTS: StepWeights = {
    StepKind.ELEMENTWISE: 2,
    StepKind.MOVEMENT: 0.4,
    StepKind.DYNAMIC: 0.1,
    StepKind.BORROWED: 0,
}


def _inner(g: GraphGenerator, arguments: Sequence[Tensor]) -> GraphGenerator:
    require(g.depth < _DEEPEST)
    inner = GraphGenerator(g.rng, g)
    for tensor in arguments:
        inner.add_input(tensor, g.known.get(tensor) or BoundedValue.exactly(g.value(tensor)))
    return inner


def _add_subgraph(inner: GraphGenerator, outputs: Sequence[Tensor]) -> int:
    inner.subgraphs.append(inner.graph(outputs))
    return len(inner.subgraphs)


def _tensor_like(g: GraphGenerator, like: Tensor) -> Tensor:
    """Returns a tensor with the type, shape and scale of `like`, usually the latest."""
    kind = like.dtype, like.shape, like.is_quantized
    alike = [t for t in g.known if (t.dtype, t.shape, t.is_quantized) == kind]
    x = alike[-1] if g.chance(0.6) else g.pick(*alike)
    if x.quantization is like.quantization:
        return x
    return g.add("QUANTIZE", x, quantization=like.quantization)


def _reversals(g: GraphGenerator, x: Tensor, times: int) -> Tensor:
    """Adds reversals, each of which takes a buffer of the same size and fuses with nothing."""
    for _ in range(times if x.rank else 0):
        x = g.add("REVERSE_V2", x, ints(g.between(0, x.rank - 1)))
    return x


def _body(inner: GraphGenerator, values: Sequence[Tensor]) -> list[Tensor]:
    """Generates a subgraph's body, through which some values pass unchanged but are read."""
    first, *others = values
    x = first
    if others and others[0].dtype is not DType.BOOL:
        with inner.attempt():
            x = _reversals(inner, inner.add("SUB", first, others[0]), inner.between(0, 3))
    grow(inner, x, inner.between(0, 4), _BODY_WEIGHTS, branching=0.2)
    rest = (tensor if inner.chance(0.5) else _tensor_like(inner, tensor) for tensor in others)
    return [_tensor_like(inner, first), *rest]


def _argument(g: GraphGenerator, x: Tensor) -> Tensor:
    """Picks an argument, often one that nothing else keeps live."""
    return _reversals(g, x, 1) if g.chance(0.5) else g.pick(g.twin(x), g.pick(*g.known))


def _arguments(g: GraphGenerator, x: Tensor) -> list[Tensor]:
    return [x, *(_argument(g, x) for _ in range(g.pick(0, 1, 1, 2)))]


def _results(g: GraphGenerator, arguments: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(g.name(), t.dtype, t.shape, t.quantization) for t in arguments]


@step(StepKind.CONTROL)
def branch(g: GraphGenerator, x: Tensor) -> Tensor:
    arguments, flag = _arguments(g, x), g.pick(*g.known)
    if g.depth or g.chance(0.3):
        corner = g.add("SLICE", flag, ints(*[0] * flag.rank), ints(*[1] * flag.rank))
        corner = g.add("RESHAPE", corner, ints(1))
        flag = g.add("GREATER", corner, g.constant(0, corner), dtype=DType.BOOL)
    else:
        flag = g.input(DType.BOOL, [1])
    inners = _inner(g, arguments), _inner(g, arguments)
    then, otherwise = (_add_subgraph(inner, _body(inner, inner.inputs)) for inner in inners)
    options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return g.append(make_node("IF", [flag, *arguments], *_results(g, arguments), **options))[0]


@step(StepKind.CONTROL)
def loop(g: GraphGenerator, x: Tensor) -> Tensor:
    values = [Tensor.constant(g.name(), np.array(0, np.int32)), *_arguments(g, x)]
    test, iteration = _inner(g, values), _inner(g, values)
    limit = np.array(g.pick(0, 1, 2, 2, 3, 3), np.int32)
    condition = _add_subgraph(test, [test.add("LESS", test.inputs[0], limit, dtype=DType.BOOL)])
    counter, *carried = iteration.inputs
    results = _body(iteration, carried)
    body = _add_subgraph(
        iteration, [iteration.add("ADD", counter, np.array(1, np.int32)), *results]
    )
    options = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    return g.append(make_node("WHILE", values, *_results(g, values), **options))[1]


@step(StepKind.DYNAMIC, 1.2)
def growing_loop(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a loop that appends to a tensor in each iteration, as a decoder does to its keys."""
    axis = dynamic_axis(g, x)
    growing = replace(x, shape=_with_new_size(g, x, axis), data=None)
    values = [Tensor.constant(g.name(), np.array(0, np.int32)), x, x]
    test, iteration = _inner(g, values), _inner(g, values)
    for inner in (test, iteration):
        inner.declare(inner.inputs[1], growing.shape)
    limit = np.array(g.pick(0, 1, 2, 3), np.int32)
    condition = _add_subgraph(test, [test.add("LESS", test.inputs[0], limit, dtype=DType.BOOL)])
    counter, whole, first = iteration.inputs
    grow(iteration, first, g.between(0, 2), _BODY_WEIGHTS)
    added = _tensor_like(iteration, g.pick(first, first, whole))
    longer = iteration.add("CONCATENATION", whole, added, axis=axis, quantization=x.quantization)
    following = iteration.add("ADD", counter, np.array(1, np.int32))
    body = _add_subgraph(iteration, [following, longer, first])
    options = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    results = _results(g, [values[0], growing, x])
    y = g.append(make_node("WHILE", values, *results, **options))[1]
    return g.declare(y, _with_new_size(g, x, axis, g.value(y).shape[axis]))


@step(StepKind.DYNAMIC, 0.7)
def uneven_branch(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds branches whose results differ in shape, chosen by a size or by an input."""
    axis = dynamic_axis(g, x)
    if g.depth or g.chance(0.5):
        size = g.add("GATHER", g.add("SHAPE", x, dtype=DType.INT32), ints(axis))
        flag = g.add(g.pick("GREATER", "EQUAL"), size, ints(g.pick(1, 4, 8)), dtype=DType.BOOL)
    else:
        flag = g.input(DType.BOOL, [1])
    doubling, keeping = _inner(g, [x]), _inner(g, [x])
    parts = *doubling.inputs, *_body(doubling, doubling.inputs)
    longer = doubling.add("CONCATENATION", *parts, axis=axis, quantization=x.quantization)
    options = {
        "then_subgraph_index": _add_subgraph(doubling, [longer]),
        "else_subgraph_index": _add_subgraph(keeping, _body(keeping, keeping.inputs)),
    }
    (y,) = g.append(make_node("IF", [flag, x], *_results(g, [x]), **options))
    return g.declare(y, _with_new_size(g, x, axis, g.value(y).shape[axis]))


def _with_new_size(g: GraphGenerator, x: Tensor, axis: int, hint: int | None = None) -> Shape:
    symbol = Symbol(g.name(), g.value(x).shape[axis] if hint is None else hint)
    return (*x.shape[:axis], symbol.dim, *x.shape[axis + 1 :])


@step(StepKind.CONTROL, 0.4)
def call(g: GraphGenerator, x: Tensor) -> Tensor:
    """Adds a subgraph, and calls it once or twice."""
    arguments = _arguments(g, x)
    inner = _inner(g, arguments)
    number = _add_subgraph(inner, _body(inner, inner.inputs))
    for _ in range(g.between(1, 2)):
        arguments = g.append(make_node("CALL", arguments, *_results(g, arguments), subgraph=number))
    return arguments[0]


@step(StepKind.CONTROL, 1.5)
def variable(g: GraphGenerator, x: Tensor) -> Tensor:
    """Reads and assigns, with steps between. Tensors of one type and shape share a variable."""
    require(is_static(x.shape) and x.value is None)
    key = f"{x.dtype}{x.shape}{x.is_quantized and (x.scale, x.zero_point)}"

    def touch(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        handle = Tensor(g.name(), DType.RESOURCE, ())
        naming = make_node("VAR_HANDLE", [], handle, shared_name=key)
        return g.append(naming, make_node(op, [handle, *inputs], *outputs))

    def read() -> Tensor:
        return touch("READ_VARIABLE", [], [replace(x, name=g.name())])[0]

    old = read()
    if x.rank and g.chance(0.3):
        new = overwrite(g, old)
    else:
        y = g.add("LOGICAL_OR" if x.dtype is DType.BOOL else g.pick("ADD", "SUB"), old, x)
        grow(g, y, g.pick(0, 0, 1, 2), {**_BODY_WEIGHTS, StepKind.CONTROL: 0.5})
        new = _tensor_like(g, x)
    touch("ASSIGN_VARIABLE", [new], [])
    after = g.pick(old, new, read())
    return g.add("LOGICAL_AND" if x.dtype is DType.BOOL else "MAXIMUM", after, x)
