"""Generates a random case, and its expected outputs, from a seed."""

from dataclasses import replace
from math import prod

import numpy as np

from fuzz.differential import steps  # noqa: F401 (they register themselves)
from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.case import Case, Sample
from fuzz.differential.generator import GraphGenerator
from fuzz.differential.oracle import Expectations, Oracle, UndeterminedFlowError
from fuzz.differential.profiles import random_profile
from fuzz.differential.steps.registry import StepKind, grow
from fuzz.differential.values import extreme_value, random_value
from roundel.errors import InputError, ModelError
from roundel.ir import Model, Symbol, Tensor
from roundel.ir.dims import evaluate, is_static, symbols_in
from roundel.ops.core.linking import link
from roundel.passes.simplify import simplify

#: Sizes on and around the widths of vectors and tiles.
_TILE_EDGES = 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 47, 48, 63, 64, 65
#: Other sizes may make the inputs this many times larger, or else up to this many elements.
_MAX_GROWTH, _SMALL_INPUT = 2, 8192


def random_case(seed: int, dynamic_share: float = 0.4) -> tuple[Case, Expectations]:
    g = GraphGenerator(np.random.default_rng(seed))
    dtype, dims, step_weights, max_steps = random_profile(g)
    spatial = tuple(range(1, len(dims) - 1))
    choices = (0,), (1,), (0, 1), (len(dims) - 2,), spatial, spatial, (0, *spatial)
    dynamic = g.pick(*choices * 3, (len(dims) - 1,)) if g.chance(dynamic_share) else ()
    shape = [Symbol(f"n{axis}", n).dim if axis in dynamic else n for axis, n in enumerate(dims)]
    x = g.input(dtype, shape)
    if g.chance(0.2):
        g.input(x.dtype, shape)
    step_weights = {**step_weights, StepKind.DYNAMIC: g.pick(0.2, 1, 3) if dynamic else 0.05}
    x = grow(g, x, g.between(2, max_steps), step_weights)
    return _comparable_runs(Case(Model((g.graph(_outputs(g, x)), *g.subgraphs)), _samples(g)))


def _outputs(g: GraphGenerator, last: Tensor) -> list[Tensor]:
    """Picks most unused results, and some tensors that are already inputs, operands or outputs."""
    read = {tensor for node in g.nodes for tensor in node.operands}
    output_counts = {tensor: len(node.outputs) for node in g.nodes for tensor in node.outputs}
    unused = (tensor for tensor in g.known if tensor not in read and tensor is not last)
    ends = [tensor for tensor in unused if g.chance(0.9 / output_counts.get(tensor, 1))]
    outputs = [last, *ends, *(g.pick(*g.known) for _ in range(g.pick(0, 0, 0, 1, 2)))]
    if constants := [t for node in g.nodes for t in node.operands if t.is_constant]:
        outputs += [g.pick(*constants)] * g.pick(*[0] * 30, 1, 2)
    return [outputs[number] for number in g.rng.permutation(len(outputs))]


def _other_shapes(g: GraphGenerator, forced: int | None) -> list[tuple[int, ...]]:
    """Draws a shape for each input. One dynamic axis at least has the size `forced`, if given."""
    symbols = sorted(symbols_in(dim for tensor in g.inputs for dim in tensor.shape))
    free = [symbol for symbol in symbols if symbol not in g.ties]
    limit = max(_MAX_GROWTH * sum(g.value(tensor).size for tensor in g.inputs), _SMALL_INPUT)
    while True:
        sizes = {s: g.pick(g.pick(*_TILE_EDGES), g.between(1, s.hint + 6)) for s in free}
        if free and forced is not None:
            sizes |= dict.fromkeys(g.pick(free, [g.pick(*free)]), forced)
        for symbol, dim in g.ties.items():
            sizes[symbol] = max(evaluate(dim, sizes), 0)
        shapes = [[max(evaluate(dim, sizes), 0) for dim in tensor.shape] for tensor in g.inputs]
        if sum(map(prod, shapes)) <= limit:
            break
    if symbols and g.chance(0.15):
        # One axis goes its own way, which breaks any guard that ties it to another.
        number = g.pick(*(n for n, t in enumerate(g.inputs) if not is_static(t.shape)))
        axis = g.pick(*(a for a, d in enumerate(g.inputs[number].shape) if not is_static([d])))
        shapes[number][axis] = g.pick(1, shapes[number][axis] + 1)
    return list(map(tuple, shapes))


def _samples(g: GraphGenerator) -> list[Sample]:
    """Returns the inputs that the graph was generated on, and more. The third is extreme."""
    first = [g.value(tensor) for tensor in g.inputs]
    runs = [(random_value, _other_shapes(g, None)) for _ in range(2)]
    same_shapes = [value.shape for value in first]
    runs.insert(1, (extreme_value, _other_shapes(g, None) if g.chance(0.3) else same_shapes))
    if not all(is_static(tensor.shape) for tensor in g.inputs):
        runs += [(random_value, _other_shapes(g, forced)) for forced in (0, 1, None)]
    return [
        first,
        *(
            [
                g.value(tensor) if tensor in g.pinned else draw(g.rng, tensor.dtype, shape)
                for tensor, shape in zip(g.inputs, shapes, strict=True)
            ]
            for draw, shapes in runs
        ),
    ]


def _comparable_runs(case: Case) -> tuple[Case, Expectations]:
    """Sets aside the runs that the reference refuses, and drops those that rounding steers."""
    graph, oracle, results = link(case.model), Oracle(), []
    for number, sample in enumerate(case.samples):
        try:
            # The reference engine checks the shapes in subgraphs too, whether or not they will run.
            simplify(graph, [array.shape for array in sample])
            results.append(oracle.run(graph, list(map(BoundedValue.exactly, sample))))
        except (InputError, ModelError):
            refused = [*case.refused, sample]
            return _comparable_runs(replace(case.without_run(number), refused=refused))
        except UndeterminedFlowError:
            return _comparable_runs(case.without_run(number))
    return case, results
