"""The native engine: finds or compiles the code for each set of input shapes, and runs it."""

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
    def __init__(self, subject: LazyGraph | GraphPart, target: Target, state: State) -> None:
        self._programs = _Programs(subject, target, state)
        self._run_for = lru_cache(_SHAPES_KEPT)(self._programs.run_for)

    def open(self) -> tuple[Interface, Executable | None]:
        """Compiles for the shapes that the model declares, if one program can serve them."""
        interface, self._programs.general = self._programs.load(None)
        return interface, self._programs.general

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Takes contiguous arrays of the right types."""
        return self._run_for(tuple(array.shape for array in arrays))(arrays)


class _Programs:
    def __init__(self, subject: LazyGraph | GraphPart, target: Target, state: State) -> None:
        self.subject, self.target, self.state = subject, target, state
        #: The program that is tried first.
        self.general: Executable | None = None
        #: Takes over if no one program can serve the lengths that vary, but several can.
        self._divided: Run | None = None
        self._first_shapes: Shapes | None = None
        self._patterns_tried: set[tuple[tuple[object, ...], ...]] = set()
        self._specimens: dict[tuple[Shape, ...], ShapeGuards] = {}

    def run_for(self, shapes: Shapes) -> Run:
        with compiling():
            return self._find_or_compile(shapes)

    def _find_or_compile(self, shapes: Shapes) -> Run:
        general = self.general
        values = symbol_values(general.manifest, shapes) if general else None
        if not (general and values is not None and self._takes(general.manifest, values)):
            self.subject.check_shapes(shapes)
        if values is None and not self._divided and (symbolic := self._widened(shapes)):
            if widened := self.load(symbolic)[1]:
                general = self.general = widened
                values = symbol_values(general.manifest, shapes)
            elif (stepwise := self._in_steps(symbolic)).with_new_lengths:
                self._divided = stepwise.run
        if values is None and self._divided:
            return self._divided
        executable = general if values is not None else self.load(shapes)[1]
        return _Pool(executable, values or {}, self.state).run if executable else self._stepwise

    def _takes(self, manifest: Manifest, values: Mapping[Symbol, int]) -> bool:
        """Whether the lengths are soon found to be right."""
        if all(symbol.hint == value for symbol, value in values.items()):
            return True
        with importing():
            from roundel.runtime.shape_guards import ShapeGuards

        shapes = tuple(port.shape for port in manifest.inputs)
        if shapes not in self._specimens:
            self._specimens[shapes] = ShapeGuards(self.subject.graph, shapes)
        return self._specimens[shapes].take(values)

    def _widened(self, shapes: Shapes) -> list[Shape] | None:
        """Nothing says which lengths of a part will vary, so those that have become symbols."""
        first = self._first_shapes = self._first_shapes or shapes
        if not isinstance(self.subject, GraphPart) or list(map(len, first)) != list(
            map(len, shapes)
        ):
            return None
        known = [port.shape for port in self.general.manifest.inputs] if self.general else first
        symbols: dict[object, Symbol] = {}

        def dim(before: object, now: int) -> Symbol | int:
            if before == now:
                return now
            return symbols.setdefault((before, now), Symbol(f"length{len(symbols)}", now))

        dims = [list(map(dim, *both)) for both in zip(known, shapes, strict=True)]
        pattern = tuple(tuple(d.name if isinstance(d, Symbol) else d for d in s) for s in dims)
        if not symbols or pattern in self._patterns_tried:
            return None
        self._patterns_tried.add(pattern)
        return [tuple(d.dim if isinstance(d, Symbol) else d for d in s) for s in dims]

    @cached_property
    def _stepwise(self) -> Run:
        return self._in_steps(None).run

    def _in_steps(self, shapes: Sequence[Shape] | None) -> "PartitionedGraph":
        with importing():
            from roundel.runtime.partitioned import PartitionedGraph

        target, state = self.target, self.state

        def engine(graph: Graph) -> Run:
            return NativeEngine(GraphPart(graph), target, state).run

        return PartitionedGraph(self.subject.graph, engine, state, shapes)

    def load(self, shapes: Sequence[Shape] | None) -> tuple[Interface, Executable | None]:
        """The code for these input shapes or, given None, for those that the model declares."""
        subject, target = self.subject, self.target
        key = cache.make_key(
            subject.identity,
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

        subject, target = self.subject, self.target
        if shapes is None:
            program = compile_declared(subject.graph, target)
        else:
            program = compile_graph(subject.graph, target, shapes)
        if program is None:
            return subject.interface, None
        compiled = object_code(program, target)
        description_text = to_json((tuple(vars(subject.interface).values()), program.manifest))
        cache.store(key, [description_text.encode(), *compiled, program.constants])
        return subject.interface, Executable(program.manifest, compiled, program.constants)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects and little garbage, so collecting would add a third to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Pool:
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
