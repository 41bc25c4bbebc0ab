"""Compiles a graph whose dynamic axes have a stated maximum, and get their lengths at each run.

The kernels take the lengths as arguments, as they do in a session. The arena is planned once, with
each buffer at the largest size that it has for any lengths in range.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from roundel.compiler.program import Port
from roundel.compiler.static_program import StaticProgram, compile_static
from roundel.errors import InputError, ModelError, OptionError, UnsupportedError
from roundel.firmware.graph import refuse_without_kernels
from roundel.ir import Array, Dim, Graph, Shape, Symbol
from roundel.ir.dims import (
    bounds,
    format_shape,
    free_symbols,
    in_dependency_order,
    is_static,
    shape_hint,
    substitute,
    terms_of,
)
from roundel.ir.guards import Guard, ShapeEnv
from roundel.kernels.view import NeedsStaticShapeError
from roundel.lang.targets import Target
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.passes.simplify import simplify_with_guards
from roundel.runtime.input_shapes import static_ports

#: Up to this many combinations of lengths are each evaluated. Beyond, interval arithmetic serves.
_MAX_ENUMERATED = 1 << 20
_MAX_TENSOR_GIB = 1
_REMEDY = "fix the shapes with --input-shapes, in place of --max-shapes"


class Length(NamedTuple):
    """A parameter of NAME_run, which gives the size of some dynamic axes."""

    symbol: Symbol
    name: str
    least: int

    @property
    def greatest(self) -> int:
        return self.symbol.hint


def length_symbol(number: int, greatest: int) -> Symbol:
    """Returns a symbol for a length. Its hint is its maximum, so kernels are tuned for that."""
    return Symbol(f"length{number or ''}", greatest, low=1, high=greatest)


def with_lengths(ports: Sequence[Port], maxima: Sequence[Port]) -> list[Port]:
    """Makes a length of each dynamic axis that has a maximum above 1. The others are fixed."""
    symbols: dict[tuple[Dim, int], Symbol] = {}

    def axis(dim: Dim, greatest: Dim) -> Dim:
        if isinstance(dim, int) or not isinstance(greatest, int) or greatest <= 1:
            return greatest
        return symbols.setdefault((dim, greatest), length_symbol(len(symbols), greatest)).dim

    sized = []
    for port, given, fixed in zip(ports, maxima, static_ports(maxima), strict=True):
        dims = zip(map(axis, port.shape, given.shape), given.shape, fixed.shape, strict=True)
        shape = tuple(dim if isinstance(most, int) else size for dim, most, size in dims)
        sized.append(port._replace(shape=shape))
    named = ", ".join(map(str, ports[:8]))
    if not symbols and not all(is_static(port.shape) for port in ports):
        raise OptionError(
            f"--max-shapes gives no dynamic axis a maximum above 1 in {named}",
            remedy="give the greatest length, or fix the shapes with --input-shapes alone",
        )
    if not symbols:
        raise OptionError(
            f"--max-shapes leaves no axis dynamic in {named}",
            remedy="leave it out, or make an axis dynamic with roundel edit --input-shapes",
        )
    return sized


def compile_for_lengths(
    graph: Graph, shapes: Sequence[Shape], target: Target, *, ram: int | None, any_weights: bool
) -> tuple[StaticProgram, list[Length]]:
    """Compiles a linked graph for input shapes whose symbols come from `length_symbol`."""
    env = ShapeEnv(sorted(free_symbols(dim for shape in shapes for dim in shape)), _MAX_TENSOR_GIB)
    with env.active():
        graph = _inferred(graph, shapes, env)
    # Axes that the model needs to be equal now share one length.
    solved = {symbol: dim for symbol, dim in env.replacements.items() if not symbol.definition}
    symbols = sorted(free_symbols(dim for tensor in graph.inputs for dim in tensor.shape))
    guards = [
        guard._replace(operands=tuple(substitute(dim, solved) for dim in guard.operands))
        for guard in graph.guards
    ]
    on_lengths = [g for g in guards if free_symbols(g.operands) <= set(symbols)]
    for guard in graph.guards:
        if free_symbols(guard.operands) <= {*symbols, *solved} and not guard.holds({}):
            raise _unsuitable(shapes, f"{guard.place or 'it'} needs {guard}")
    space = _LengthSpace(symbols, on_lengths)
    on_data = (guard for guard in guards if guard not in on_lengths)
    graph = replace(graph, guards=(*space.guards, *on_data))
    try:
        with env.active():
            program = compile_static(
                graph, target, ram=ram, any_weights=any_weights, largest=cache(space.largest)
            )
    except (NeedsStaticShapeError, ShapeUndecidedError) as error:
        raise UnsupportedError(
            "cannot export a dynamic length: one of the model's kernels needs a fixed size",
            remedy=_REMEDY,
        ) from error
    return program, [Length(symbol, symbol.name, space.least[symbol]) for symbol in symbols]


def _inferred(graph: Graph, shapes: Sequence[Shape], env: ShapeEnv) -> Graph:
    try:
        inference = simplify_with_guards(graph, shapes, env)
    except ModelError as error:
        raise _unsuitable(shapes, str(error)) from error
    refuse_without_kernels(inference)
    if not inference.is_complete:
        nodes = inference.graph.nodes
        culprit = next((n for n in nodes if not inference.undecided.isdisjoint(n.outputs)), None)
        raise UnsupportedError(
            f"cannot export a dynamic length: {culprit or 'a node'} needs fixed shapes",
            remedy=_REMEDY,
        )
    return inference.graph


def _unsuitable(shapes: Sequence[Shape], reason: str) -> InputError:
    listed = ", ".join(format_shape(shape_hint(shape)) for shape in shapes)
    return InputError(f"the model cannot take inputs of the maximum shape {listed}: {reason}")


class _LengthSpace:
    """All combinations of the lengths, as a grid with an axis for each."""

    def __init__(self, symbols: Sequence[Symbol], guards: Sequence[Guard]) -> None:
        #: The guards that a run must test, once each length is from its `least` to its maximum.
        #: Tensors that fit at the maximum need none.
        self.guards = [g for g in guards if g.relation != "fits" and len(set(g.operands)) > 1]
        self.least = dict.fromkeys(symbols, 1)
        self._values: dict[Symbol, Array] = {}
        self._is_valid: Array | None = None
        sizes = [symbol.hint for symbol in symbols]
        if prod(sizes) > _MAX_ENUMERATED:
            return
        self._values = {s: axis + 1 for s, axis in zip(symbols, np.indices(sizes), strict=True)}
        holds = {guard: self._holds(guard) for guard in self.guards}
        self._is_valid = valid = reduce(np.logical_and, holds.values(), np.ones(sizes, bool))
        self.least = {symbol: int(self._values[symbol][valid].min()) for symbol in symbols}
        in_range = tuple(slice(least - 1, None) for least in self.least.values())
        self.guards = [g for g in holds if not np.broadcast_to(holds[g], sizes)[in_range].all()]

    def largest(self, size: Dim) -> int:
        """Returns an upper bound of a size, which is tight if the grid could be enumerated."""
        if not free_symbols([size]) <= self.least.keys():
            raise UnsupportedError(
                "cannot export a dynamic length: the size of a tensor depends on the data, and C "
                "needs a bound for every buffer",
                remedy=_REMEDY,
            )
        if isinstance(size, int) or self._is_valid is None:
            return max(int(bounds(size)[1]), 0)
        return int(self._evaluate(size)[self._is_valid].max(initial=0))

    def _holds(self, guard: Guard) -> Array:
        left, right = map(self._evaluate, guard.operands)
        return np.asarray(left == right if guard.relation == "==" else left <= right)

    def _evaluate(self, dim: Dim) -> Array:
        values = dict(self._values)

        def polynomial(dim: Dim) -> Array:
            terms = (
                reduce(np.multiply, map(values.__getitem__, symbols), np.array(factor))
                for symbols, factor in terms_of(dim)
            )
            return np.asarray(sum(terms))

        for symbol in in_dependency_order([dim]):
            if symbol.definition:
                operation, left, right = symbol.definition
                a, b = polynomial(left), polynomial(right)
                if operation == "//":
                    values[symbol] = a // np.maximum(b, 1)
                else:
                    values[symbol] = np.minimum(a, b) if operation == "min" else np.maximum(a, b)
        return polynomial(dim)
