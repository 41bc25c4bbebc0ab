"""Generates a random case, and its expected outputs, from a seed."""

import numpy as np

from fuzz.differential import steps  # noqa: F401 (they register themselves)
from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.case import Case, Sample
from fuzz.differential.generator import GraphGenerator
from fuzz.differential.oracle import Expectations, Oracle, UndeterminedFlowError
from fuzz.differential.profiles import random_profile
from fuzz.differential.steps.registry import grow
from fuzz.differential.values import extreme_value, random_value
from roundel.errors import InputError, ModelError
from roundel.ir import Model, Symbol, Tensor
from roundel.ir.dims import evaluate, symbols_in
from roundel.ops.core.linking import link
from roundel.passes.simplify import simplify


def random_case(seed: int) -> tuple[Case, Expectations]:
    g = GraphGenerator(np.random.default_rng(seed))
    dtype, dims, step_weights, max_steps = random_profile(g)
    dynamic = g.pick(*[()] * 12, (0,), (0,), (1,), (1,), (0, 1), (1, 2))
    shape = [Symbol(f"n{axis}", n).dim if axis in dynamic else n for axis, n in enumerate(dims)]
    x = g.input(dtype, shape)
    if g.chance(0.2):
        g.input(x.dtype, shape)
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


def _other_size(g: GraphGenerator, symbol: Symbol) -> int:
    return g.pick(0, 1, 1, *(g.between(1, symbol.hint + 6) for _ in range(12)))


def _samples(g: GraphGenerator) -> list[Sample]:
    """Returns the inputs that the graph was generated on, and three more, the second extreme."""
    symbols = sorted(symbols_in(dim for tensor in g.inputs for dim in tensor.shape))
    samples: list[Sample] = [[g.value(tensor) for tensor in g.inputs]]
    for draw in (random_value, extreme_value, random_value):
        varies = draw is random_value or g.chance(0.3)
        sizes = {s: _other_size(g, s) if varies else s.hint for s in symbols}
        shapes = (tuple(evaluate(dim, sizes) for dim in tensor.shape) for tensor in g.inputs)
        samples.append(
            [
                g.value(tensor) if tensor in g.pinned else draw(g.rng, tensor.dtype, shape)
                for tensor, shape in zip(g.inputs, shapes, strict=True)
            ]
        )
    return samples


def _comparable_runs(case: Case) -> tuple[Case, Expectations]:
    """Drops the runs that the reference refuses, or whose control flow rounding decides."""
    graph, oracle, results = link(case.model), Oracle(), []
    for number, sample in enumerate(case.samples):
        try:
            # A session checks the shapes in subgraphs too, whether or not they will run.
            simplify(graph, [array.shape for array in sample])
            results.append(oracle.run(graph, list(map(BoundedValue.exactly, sample))))
        except (InputError, ModelError, UndeterminedFlowError):
            return _comparable_runs(case.without_run(number))
    return case, results
