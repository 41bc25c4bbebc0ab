"""Implements the native engine: finds or compiles the code for each input shape, and runs it.

It prefers one program with symbolic dimensions. Failing that, it specializes a program for each
shape, or partitions the graph.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from roundel.compiler.program import Manifest, from_json, to_json
from roundel.ir import Array, Graph, Shape, Symbol
from roundel.ir.locks import compiling, importing
from roundel.ir.state import State
from roundel.lang.targets import Target
from roundel.runtime import cache
from roundel.runtime.executable import Executable, Runner, Shapes, symbol_values
from roundel.runtime.lazy_graph import GraphPart, Interface, LazyGraph

if TYPE_CHECKING:
    from roundel.runtime.partitioned import PartitionedGraph
    from roundel.runtime.shape_guards import ShapeGuards

#: How many sets of input shapes keep their memory plan and arena, and any code of their own.
_SHAPES_KEPT = 16

Run = Callable[[Sequence[Array]], list[Array]]


class NativeEngine:
    def __init__(self, source: LazyGraph | GraphPart, target: Target, state: State) -> None:
        self._programs = _Programs(source, target, state)
        self._run_for = lru_cache(_SHAPES_KEPT)(self._programs.run_for)

    def open(self) -> tuple[Interface, Executable | None]:
        """Compiles for the shapes that the model declares, if one program can serve them."""
        interface, self._programs.general = self._programs.load(None)
        return interface, self._programs.general

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the graph on contiguous arrays of the right types."""
        return self._run_for(tuple(array.shape for array in arrays))(arrays)


class _Programs:
    """The compiled programs of one graph."""

    def __init__(self, source: LazyGraph | GraphPart, target: Target, state: State) -> None:
        self.source, self.target, self.state = source, target, state
        #: The program that is tried first.
        self.general: Executable | None = None
        #: Takes over if no one program can serve the dimensions that vary, but several can.
        self._partitioned_run: Run | None = None
        self._first_shapes: Shapes | None = None
        self._patterns_tried: set[tuple[tuple[object, ...], ...]] = set()
        self._guards: dict[tuple[Shape, ...], ShapeGuards] = {}

    def run_for(self, shapes: Shapes) -> Run:
        with compiling():
            return self._find_or_compile(shapes)

    def _find_or_compile(self, shapes: Shapes) -> Run:
        general = self.general
        values = symbol_values(general.manifest, shapes) if general else None
        if not (general and values is not None and self._passes_guards(general.manifest, values)):
            self.source.check_shapes(shapes)
        if values is None and not self._partitioned_run and (symbolic := self._generalize(shapes)):
            if generalized := self.load(symbolic)[1]:
                general = self.general = generalized
                values = symbol_values(general.manifest, shapes)
            elif (parts := self._partition(symbolic)).shape_nodes:
                self._partitioned_run = parts.run
        if values is None and self._partitioned_run:
            return self._partitioned_run
        executable = general if values is not None else self.load(shapes)[1]
        if executable is None:
            return self._run_in_parts
        return _RunnerPool(executable, values or {}, self.state).run

    def _passes_guards(self, manifest: Manifest, values: Mapping[Symbol, int]) -> bool:
        """Returns whether the shape guards accept these values, which spares a full check."""
        if all(symbol.hint == value for symbol, value in values.items()):
            return True
        with importing():
            from roundel.runtime.shape_guards import ShapeGuards

        shapes = tuple(port.shape for port in manifest.inputs)
        if shapes not in self._guards:
            self._guards[shapes] = ShapeGuards(self.source.graph, shapes)
        return self._guards[shapes].accept(values)

    def _generalize(self, shapes: Shapes) -> list[Shape] | None:
        """Returns a part's shapes with a symbol for each dimension that has changed so far.

        Nothing says in advance which will vary. Returns None if there is nothing new to try.
        """
        first = self._first_shapes = self._first_shapes or shapes
        same_ranks = list(map(len, first)) == list(map(len, shapes))
        if not isinstance(self.source, GraphPart) or not same_ranks:
            return None
        known = [port.shape for port in self.general.manifest.inputs] if self.general else first
        symbols: dict[object, Symbol] = {}

        def dim(before: object, now: int) -> Symbol | int:
            if before == now:
                return now
            return symbols.setdefault((before, now), Symbol(f"dim{len(symbols)}", now))

        dims = [list(map(dim, *both)) for both in zip(known, shapes, strict=True)]
        pattern = tuple(tuple(d.name if isinstance(d, Symbol) else d for d in s) for s in dims)
        if not symbols or pattern in self._patterns_tried:
            return None
        self._patterns_tried.add(pattern)
        return [tuple(d.dim if isinstance(d, Symbol) else d for d in s) for s in dims]

    @cached_property
    def _run_in_parts(self) -> Run:
        return self._partition(None).run

    def _partition(self, shapes: Sequence[Shape] | None) -> "PartitionedGraph":
        with importing():
            from roundel.runtime.partitioned import PartitionedGraph

        target, state = self.target, self.state

        def engine(graph: Graph) -> Run:
            return NativeEngine(GraphPart(graph), target, state).run

        return PartitionedGraph(self.source.graph, engine, state, shapes)

    def load(self, shapes: Sequence[Shape] | None) -> tuple[Interface, Executable | None]:
        """Returns the code for these input shapes or, given None, for the declared ones."""
        source, target = self.source, self.target
        key = cache.make_key(
            source.identity,
            target.isa.name,
            target.options.threads,
            target.options.bfloat16,
            shapes,
        )
        if stored := cache.load(key):
            description, *code, constants = stored
            interface, manifest = from_json(bytes(description))
            return Interface(*interface), Executable(manifest, list(map(bytes, code)), constants)

        with _collector_paused():
            return self._compile(shapes, key)

    def _compile(
        self, shapes: Sequence[Shape] | None, key: str
    ) -> tuple[Interface, Executable | None]:
        with importing():
            from roundel.compiler.pipeline import compile_declared, compile_graph
            from roundel.runtime.build import object_code

        source, target = self.source, self.target
        if shapes is None:
            program = compile_declared(source.graph, target)
        else:
            program = compile_graph(source.graph, target, shapes)
        if program is None:
            return source.interface, None
        compiled = object_code(program, target)
        description_text = to_json((tuple(vars(source.interface).values()), program.manifest))
        cache.store(key, [description_text.encode(), *compiled, program.constants])
        return source.interface, Executable(program.manifest, compiled, program.constants)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would add a third to the time of compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _RunnerPool:
    """The idle runners for one set of shapes: as many as have ever been needed at once."""

    def __init__(self, executable: Executable, values: dict[Symbol, int], state: State) -> None:
        self._executable, self._values, self._state = executable, values, state
        self._idle: list[Runner] = []

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            runner = self._idle.pop()
        except IndexError:
            with compiling():
                runner = self._executable.runner(self._values, self._state)
        try:
            return runner(*arrays)
        finally:
            self._idle.append(runner)
