"""Times each step within a whole run, so that it finds the caches as its neighbours leave them."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from roundel.compiler.pipeline import compile_declared, compile_graph
from roundel.compiler.program import Port, StepInfo
from roundel.ir import Array, DType, Graph, Tensor
from roundel.ir.dims import evaluate
from roundel.ir.state import State
from roundel.lang.targets import Target
from roundel.runtime.clock import CLOCK_WORDS
from roundel.runtime.codegen.build import object_code
from roundel.runtime.executable import Executable, Runner
from roundel.runtime.host import LazyTarget
from roundel.runtime.lazy_graph import GraphPart
from roundel.runtime.native import NativeEngine
from roundel.runtime.partitioned import PartitionedGraph, needs_host
from roundel.runtime.shape_guards import accepts

_LEAST_RUNS = 5
_MOST_RUNS = 2000


class StepTime(NamedTuple):
    step: StepInfo
    shape: tuple[int, ...]
    macs: int
    seconds: float


def time_steps(
    graph: Graph, target: Target, inputs: Sequence[Array], seconds: float
) -> list[StepTime]:
    """Returns the median time of each step, less that of reading the clock."""
    shapes = tuple(array.shape for array in inputs)
    program = compile_declared(graph, target)
    if program is None or not accepts(program.manifest, shapes):
        program = compile_graph(graph, target, shapes)
    if program is None:
        return _time_stages(graph, target, inputs, seconds)
    manifest = program.manifest
    executable = Executable(manifest, object_code(program, target, timed=True), program.constants)
    # The clock is read before each step, then twice in a row to measure the reading itself.
    clock_slots = CLOCK_WORDS * (len(manifest.steps) + 2)
    runner = Runner(executable, State(), _no_results, _no_results, clock_slots)
    clock, run = runner.table[manifest.table_slots :].reshape(-1, CLOCK_WORDS), runner.run
    if len(run(*inputs)) < len(manifest.outputs):
        return _time_stages(graph, target, inputs, seconds)
    values = {symbol: int(runner.table[slot]) for symbol, slot in manifest.symbol_slots.items()}

    def once() -> Array:
        run(*inputs)
        return np.diff(clock @ [10**9, 1]) / 1e9

    *medians, overhead = _medians(once, seconds)
    return [
        StepTime(
            step,
            tuple(evaluate(dim, values) for dim in step.output.shape),
            evaluate(step.macs, values),
            max(float(median - overhead), 1e-9),
        )
        for step, median in zip(manifest.steps, medians, strict=True)
    ]


def _no_results(*_: object) -> list[Array]:
    """Stands in for the outputs of a run that breaks a guard."""
    return []


def _medians(once: Callable[[], Array], seconds: float) -> Array:
    samples: list[Array] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _LEAST_RUNS or (
        time.perf_counter() < deadline and len(samples) < _MOST_RUNS
    ):
        samples.append(once())
    return np.asarray(np.median(samples, axis=0))


def _time_stages(
    graph: Graph, target: Target, inputs: Sequence[Array], seconds: float
) -> list[StepTime]:
    """Times a partitioned graph: each host step, and each compiled part between them."""
    state = State()
    parts = PartitionedGraph(
        graph, lambda part: NativeEngine(GraphPart(part), LazyTarget.of(target), state).run, state
    )

    def once() -> Array:
        clock = [time.perf_counter()]
        parts.run(inputs, after_stage=lambda: clock.append(time.perf_counter()))
        return np.diff(clock)

    times = []
    for stage, median in zip(parts.stages, _medians(once, seconds), strict=True):
        first, last = stage.graph.nodes[0], stage.graph.nodes[-1]
        kinds = ("host", first.kind) if needs_host(first) else (n.kind for n in stage.graph.nodes)
        shown = next(iter(last.outputs), Tensor("", DType.BOOL, ()))
        step = StepInfo(str(first), first.origin, tuple(kinds), Port.of(shown), 0, shown.dtype)
        times.append(StepTime(step, shown.static_shape, 0, float(median)))
    return times
