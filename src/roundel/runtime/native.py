"""Runs a graph as machine code. One program normally serves every shape of its inputs.

That program's own guards pass other inputs on, to the first of these that can take them:

1. A *variant*: a program for symbolic shapes too, but under other assumptions, such as that an
   axis of size 1 is broadcast. There are few, however many shapes come.
2. A program for exactly those shapes, if some kernel needs a size to be a number.
3. Several programs with Python between them (`partitioned`).
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from roundel.compiler.program import Manifest, Port, Program
from roundel.errors import InputError, ModelError
from roundel.ir import Array, Graph, Shape, Symbol
from roundel.ir.dims import format_shape, is_static
from roundel.ir.guards import Guard
from roundel.ir.locks import compiling, importing
from roundel.ir.state import State
from roundel.runtime.cpython_builtin import Builtin
from roundel.runtime.executable import Executable, Runner
from roundel.runtime.host import LazyTarget
from roundel.runtime.lazy_graph import GraphPart, Interface, LazyGraph
from roundel.runtime.programs import load_or_compile
from roundel.runtime.shape_guards import (
    Shapes,
    accepts,
    explain,
    explain_refusal,
    names_an_input,
    suggest_sizes,
)

if TYPE_CHECKING:
    from roundel.runtime.partitioned import PartitionedGraph

MAX_VARIANTS = 8
#: How many sets of input shapes remember where they go, and keep any code of their own.
_SHAPES_KEPT = 16

Run = Callable[[Sequence[Array]], list[Array]]
#: Shapes with None for each size that varies.
_Pattern = tuple[tuple[int | None, ...], ...]


class NativeEngine:
    def __init__(self, subject: LazyGraph | GraphPart, target: LazyTarget, state: State) -> None:
        self._others = _OtherPrograms(subject, target, state)
        self._run: Builtin = self._others.run

    def open(self) -> tuple[Interface, Runner | None]:
        """Loads the program for the shapes that the model declares, if one can serve them."""
        others = self._others

        def compile_program() -> Program | None:
            with importing():
                from roundel.compiler.pipeline import compile_declared

            return compile_declared(others.subject.graph, others.target.resolved)

        interface, executable = load_or_compile(
            others.subject, others.target, None, compile_program
        )
        others.inputs = interface.inputs
        if executable is None:
            return interface, None
        others.main_manifest = executable.manifest
        runner = others.new_runner(executable, on_refusal=others.run)
        self._run = runner.run
        return interface, runner

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Takes contiguous arrays of the right types."""
        return self._run(*arrays)


def _changed_meanwhile(*_: object) -> list[Array]:
    raise InputError("an input was reshaped by another thread as the run began")


class _OtherPrograms:
    """Serves the inputs that the main program refuses, or all if there is none."""

    def __init__(self, subject: LazyGraph | GraphPart, target: LazyTarget, state: State) -> None:
        self.subject, self.target, self._state = subject, target, state
        #: A model's declared inputs. A part of one has none.
        self.inputs: Sequence[Port] = ()
        self.main_manifest: Manifest | None = None
        self._variants: list[tuple[Manifest, Builtin]] = []
        #: How many variants have been tried for each pattern.
        self._tried: dict[_Pattern, int] = {}
        self._patterns_by_ranks: dict[tuple[int, ...], _Pattern] = {}
        self._routes: OrderedDict[Shapes, Builtin] = OrderedDict()
        #: Takes ONNX inputs whose axes of one name differ in size.
        self._unnamed: Builtin | None = None
        self._partitioned = _Partitioned(subject, target, state)

    def new_runner(self, executable: Executable, on_refusal: Builtin) -> Runner:
        rerun = partial(self._partitioned.rerun, executable.manifest, self.inputs)
        return Runner(executable, self._state, on_refusal, rerun)

    def run(self, *arrays: Array) -> list[Array]:
        shapes = tuple(array.shape for array in arrays)
        if (route := self._routes.get(shapes)) is None:
            # Threads that meet the same compile wait here, and then find its result.
            with compiling(), self.subject.blaming_inputs():
                route = self._routes[shapes] = self._routes.get(shapes) or self._find(shapes)
                if len(self._routes) > _SHAPES_KEPT:
                    self._routes.popitem(last=False)
        return route(*arrays)

    def _find(self, shapes: Shapes) -> Builtin:
        if isinstance(self.subject, LazyGraph) and (
            unnamed := self.subject.without_axis_names(self.inputs, shapes)
        ):
            if self._unnamed is None:
                engine = NativeEngine(unnamed, self.target, self._state)
                engine.open()
                self._unnamed = lambda *arrays: engine.run(arrays)
            return self._unnamed
        for manifest, run in self._variants:
            if accepts(manifest, shapes):
                return run
        pattern = self._pattern_of(shapes)
        if any(None in shape for shape in pattern):
            while (number := self._tried.get(pattern, 0)) < MAX_VARIANTS:
                executable = self._load((pattern, number), shapes, symbolic_shapes(pattern, shapes))
                self._tried[pattern] = number + 1 if executable else MAX_VARIANTS
                if executable:
                    run = self.new_runner(executable, _changed_meanwhile).run
                    self._variants.append((executable.manifest, run))
                    if accepts(executable.manifest, shapes):
                        return run
        if executable := self._load(shapes, shapes, shapes):
            return self.new_runner(executable, _changed_meanwhile).run
        return self._partitioned.run

    def _pattern_of(self, shapes: Shapes) -> _Pattern:
        """Nothing says which sizes of a part will vary, so those are the ones that have."""
        ranks = tuple(map(len, shapes))
        declared = [port.shape for port in self.inputs] or shapes
        before = self._patterns_by_ranks.get(ranks, declared)
        pattern = self._patterns_by_ranks[ranks] = tuple(
            tuple(size if size == old else None for size, old in zip(*both, strict=True))
            for both in zip(shapes, before, strict=True)
        )
        return pattern

    def _load(
        self, variant: object, shapes: Shapes, compiled_for: Sequence[Shape]
    ) -> Executable | None:
        def compile_program() -> Program | None:
            with importing():
                from roundel.compiler.pipeline import compile_graph

            self._check(shapes)
            try:
                program = compile_graph(self.subject.graph, self.target.resolved, compiled_for)
            except ModelError:
                # The shapes themselves are right, so only the symbols can be at fault.
                if not is_symbolic:
                    raise
                return None
            return program if program and accepts(program.manifest, shapes) else None

        is_symbolic = not all(map(is_static, compiled_for))
        return load_or_compile(
            self.subject, self.target, variant, compile_program, remember_failure=is_symbolic
        ).executable

    def _check(self, shapes: Shapes) -> None:
        try:
            self.subject.check_shapes(shapes)
        except InputError as error:
            manifests = [self.main_manifest, *(manifest for manifest, _ in self._variants)]
            for manifest in filter(None, manifests if self.inputs else ()):
                if rule := explain_refusal(manifest, shapes, self.inputs):
                    remedy = suggest_sizes(manifest, shapes)
                    raise InputError(f"{rule}; {error}", remedy=remedy) from error
            raise


def symbolic_shapes(pattern: _Pattern, shapes: Shapes) -> list[Shape]:
    """Returns shapes with a symbol for each size that varies, whose hint is the size at hand."""
    return [
        tuple(
            Symbol(f"input{number}_axis{axis}", size).dim if fixed is None else size
            for axis, (fixed, size) in enumerate(zip(*both, strict=True))
        )
        for number, both in enumerate(zip(pattern, shapes, strict=True))
    ]


class _Partitioned:
    """The graph as several programs with Python between them, which is made when first needed."""

    def __init__(self, subject: LazyGraph | GraphPart, target: LazyTarget, state: State) -> None:
        self._subject, self._target, self._state = subject, target, state

    @cached_property
    def _graph(self) -> "PartitionedGraph":
        with importing():
            from roundel.runtime.partitioned import PartitionedGraph

        target, state = self._target, self._state

        def engine(graph: Graph) -> Run:
            return NativeEngine(GraphPart(graph), target, state).run

        return PartitionedGraph(self._subject.graph, engine, state)

    def run(self, *arrays: Array) -> list[Array]:
        with compiling():
            graph = self._graph
        with self._subject.blaming_inputs():
            return graph.run(arrays)

    def rerun(
        self,
        manifest: Manifest,
        inputs: Sequence[Port],
        guard: Guard,
        values: dict[Symbol, int],
        arrays: Sequence[Array],
    ) -> list[Array]:
        """Finishes a call whose program met a broken guard in a subgraph, or one about data."""
        rule = explain(manifest, guard, values, inputs or manifest.inputs)
        if not manifest.can_restart:
            # Part of the state may have changed, so there is no starting again.
            raise InputError(rule)
        try:
            return self.run(*arrays)
        except (ModelError, InputError) as error:
            if not inputs or not names_an_input(manifest, guard):
                raise
            given = ", ".join(format_shape(array.shape) for array in arrays)
            problem = f"{rule}; the model cannot take inputs of shape {given}: {error}"
            raise InputError(problem) from error
