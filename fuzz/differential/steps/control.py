"""Branches, loops, calls and variables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuzz.differential.estimate import Estimate
from fuzz.differential.growing import Grower, need
from fuzz.differential.steps.layers import ints
from fuzz.differential.steps.movement import overwrite
from fuzz.differential.steps.registry import Kind, Taste, grow, step
from roundel.ir import DType, Tensor
from roundel.ir.dims import is_static
from roundel.ops import make_node

_DEEPEST = 2
#: Most of these keep a tensor's shape, so that their results can be handed back.
_TASTE: Taste = {Kind.ELEMENTWISE: 2, Kind.MOVEMENT: 0.4, Kind.BORROWED: 0}


def _inner(g: Grower, arguments: Sequence[Tensor]) -> Grower:
    need(g.depth < _DEEPEST)
    inner = Grower(g.rng, g)
    for tensor in arguments:
        inner.given(tensor, g.known.get(tensor) or Estimate.exactly(g.value(tensor)))
    return inner


def _number(inner: Grower, outputs: Sequence[Tensor]) -> int:
    inner.subgraphs.append(inner.graph(outputs))
    return len(inner.subgraphs)


def _standing_for(g: Grower, like: Tensor) -> Tensor:
    """Mostly the latest tensor of its type and shape, and at its scale."""
    kind = like.dtype, like.shape, like.is_quantized
    alike = [t for t in g.known if (t.dtype, t.shape, t.is_quantized) == kind]
    x = alike[-1] if g.chance(0.6) else g.pick(*alike)
    if x.quantization is like.quantization:
        return x
    return g.add("QUANTIZE", x, quantization=like.quantization)


def _stirred(g: Grower, x: Tensor, times: int) -> Tensor:
    """Each time takes a buffer of the same size, and fuses with nothing."""
    for _ in range(times if x.rank else 0):
        x = g.add("REVERSE_V2", x, ints(g.between(0, x.rank - 1)))
    return x


def _body(inner: Grower, values: Sequence[Tensor]) -> list[Tensor]:
    """Some values pass through unchanged, and are read on the way."""
    first, *others = values
    x = first
    if others and others[0].dtype is not DType.BOOL:
        with inner.attempt():
            x = _stirred(inner, inner.add("SUB", first, others[0]), inner.between(0, 3))
    grow(inner, x, inner.between(0, 4), _TASTE, straying=0.2)
    rest = (tensor if inner.chance(0.5) else _standing_for(inner, tensor) for tensor in others)
    return [_standing_for(inner, first), *rest]


def _argument(g: Grower, x: Tensor) -> Tensor:
    """Often one that nothing else keeps alive."""
    return _stirred(g, x, 1) if g.chance(0.5) else g.pick(g.twin(x), g.pick(*g.known))


def _arguments(g: Grower, x: Tensor) -> list[Tensor]:
    return [x, *(_argument(g, x) for _ in range(g.pick(0, 1, 1, 2)))]


def _results(g: Grower, arguments: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(g.name(), t.dtype, t.shape, t.quantization) for t in arguments]


@step(Kind.CONTROL)
def branch(g: Grower, x: Tensor) -> Tensor:
    arguments, flag = _arguments(g, x), g.pick(*g.known)
    if g.depth or g.chance(0.3):
        corner = g.add("SLICE", flag, ints(*[0] * flag.rank), ints(*[1] * flag.rank))
        corner = g.add("RESHAPE", corner, ints(1))
        flag = g.add("GREATER", corner, g.constant(0, corner), dtype=DType.BOOL)
    else:
        flag = g.input(DType.BOOL, [1])
    inners = _inner(g, arguments), _inner(g, arguments)
    then, otherwise = (_number(inner, _body(inner, inner.inputs)) for inner in inners)
    options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return g.append(make_node("IF", [flag, *arguments], *_results(g, arguments), **options))[0]


@step(Kind.CONTROL)
def loop(g: Grower, x: Tensor) -> Tensor:
    values = [Tensor.constant(g.name(), np.array(0, np.int32)), *_arguments(g, x)]
    test, turn = _inner(g, values), _inner(g, values)
    limit = np.array(g.pick(0, 1, 2, 2, 3, 3), np.int32)
    condition = _number(test, [test.add("LESS", test.inputs[0], limit, dtype=DType.BOOL)])
    counter, *carried = turn.inputs
    results = _body(turn, carried)
    body = _number(turn, [turn.add("ADD", counter, np.array(1, np.int32)), *results])
    options = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    return g.append(make_node("WHILE", values, *_results(g, values), **options))[1]


@step(Kind.CONTROL, 0.4)
def call(g: Grower, x: Tensor) -> Tensor:
    """One subgraph, which may be called twice."""
    arguments = _arguments(g, x)
    inner = _inner(g, arguments)
    number = _number(inner, _body(inner, inner.inputs))
    for _ in range(g.between(1, 2)):
        arguments = g.append(make_node("CALL", arguments, *_results(g, arguments), subgraph=number))
    return arguments[0]


@step(Kind.CONTROL, 1.5)
def variable(g: Grower, x: Tensor) -> Tensor:
    """Reads and assigns, with steps between. Tensors of one type and shape share a variable."""
    need(is_static(x.shape) and x.value is None)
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
        grow(g, y, g.pick(0, 0, 1, 2), {**_TASTE, Kind.CONTROL: 0.5})
        new = _standing_for(g, x)
    touch("ASSIGN_VARIABLE", [new], [])
    after = g.pick(old, new, read())
    return g.add("LOGICAL_AND" if x.dtype is DType.BOOL else "MAXIMUM", after, x)
