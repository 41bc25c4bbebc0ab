"""Compiles, ahead of time, the variants that a session would compile when inputs need them.

A program for dynamic shapes may rest on assumptions, such as that no axis is broadcast. This looks
for *counterexamples*: valid shapes near the typical ones that break an assumption. Each becomes the
hints of one more symbolic program, which then takes all shapes of that kind.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from roundel.compiler.pipeline import compile_declared, compile_graph, without_kernels
from roundel.compiler.program import Manifest, Program
from roundel.errors import InputError, ModelError, UnsupportedError
from roundel.ir import DType, Shape, Symbol
from roundel.ir.dims import as_symbol, evaluate, free_symbols, is_static
from roundel.ir.guards import Guard
from roundel.lang.targets import Target
from roundel.runtime.lazy_graph import LazyGraph
from roundel.runtime.native import MAX_VARIANTS, symbolic_shapes
from roundel.runtime.shape_guards import Shapes, accepts

#: Each try costs a pass of shape inference.
_MAX_TRIES = 48


class Variants:
    """The programs of one graph. Their shapes are searched for once, and serve every target."""

    def __init__(self, subject: LazyGraph) -> None:
        self.subject = subject
        self._shapes: list[Sequence[Shape]] | None = None

    def programs(self, target: Target) -> Iterator[Program]:
        """Yields the main program and then the others, or nothing if there can be none."""
        graph = self.subject.graph
        if not (main := compile_declared(graph, target)):
            return
        yield main
        if self._shapes is None:
            self._shapes = []
            for shapes, program in self._search(main.manifest, target):
                self._shapes.append(shapes)
                yield program
        else:
            yield from filter(None, (compile_graph(graph, target, s) for s in self._shapes))

    def _search(self, main: Manifest, target: Target) -> Iterator[tuple[Sequence[Shape], Program]]:
        pattern = tuple(
            tuple(dim if isinstance(dim, int) else None for dim in port.shape)
            for port in main.inputs
        )
        manifests, tried = [main], set[Shapes]()
        # The list grows as it is walked, since a variant has assumptions of its own.
        untried = (
            shapes
            for manifest in manifests
            for shapes in _counterexamples(manifest)
            if shapes not in tried and not any(accepts(known, shapes) for known in manifests)
        )
        for shapes in islice(untried, _MAX_TRIES):
            tried.add(shapes)
            symbolic, program = symbolic_shapes(pattern, shapes), None
            with suppress(InputError, ModelError, UnsupportedError):
                self.subject.check_shapes(shapes)
                program = compile_graph(self.subject.graph, target, symbolic)
            if program and accepts(program.manifest, shapes):
                manifests.append(program.manifest)
                yield symbolic, program
                if len(manifests) > MAX_VARIANTS:
                    return

    def obstacle(self) -> UnsupportedError:
        """Explains why there is no program."""
        graph = self.subject.graph
        if any(tensor.dtype is DType.STRING for tensor in (*graph.inputs, *graph.outputs)):
            return UnsupportedError("a package cannot take or give strings", remedy="use Session")
        if node := next(without_kernels(graph), None):
            return UnsupportedError(f"{node} runs only in Python", remedy="use Session")
        if all(is_static(tensor.shape) for tensor in graph.inputs):
            return UnsupportedError(
                "the model's data decides a rank or an axis, so it needs Python between its steps",
                remedy="use Session",
            )
        return UnsupportedError(
            "no one program can serve all sizes of the model's dynamic axes",
            remedy="name the shapes to compile for with --also-shapes",
        )


def _counterexamples(manifest: Manifest) -> Iterator[Shapes]:
    """Yields shapes that break an assumption, by giving one size or some equal ones a new value."""
    assumptions = [guard for guard in manifest.guards if guard.is_assumption]
    required = [guard for guard in manifest.guards if not guard.is_assumption]
    typical = {symbol: max(symbol.hint, 2) for symbol in sorted(manifest.input_symbols)}
    for symbol in typical:
        for other in _equal_to(symbol, manifest.guards):
            typical[other] = typical[symbol]
    for symbol in sorted(free_symbols(dim for guard in assumptions for dim in guard.operands)):
        for group in (_equal_to(symbol, required), _equal_to(symbol, manifest.guards)):
            for size in (1, 2, typical[symbol] + 1, 2 * typical[symbol]):
                values = typical | dict.fromkeys(group, size)
                if not all(guard.holds(values) for guard in assumptions):
                    yield tuple(
                        tuple(evaluate(dim, values) for dim in port.shape)
                        for port in manifest.inputs
                    )


def _equal_to(symbol: Symbol, guards: Sequence[Guard]) -> set[Symbol]:
    """Returns the symbols that a chain of the guards' equations ties to this one."""
    sides = (list(map(as_symbol, guard.operands)) for guard in guards if guard.relation == "==")
    pairs = [{a, b} for a, b in sides if a and b and not a.definition and not b.definition]
    group = {symbol}
    while joining := [pair for pair in pairs if pair & group and pair - group]:
        group = group.union(*joining)
    return group
