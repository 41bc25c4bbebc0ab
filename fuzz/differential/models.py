"""From a seed to a case."""

import numpy as np

from fuzz.differential import steps  # noqa: F401 (they register themselves)
from fuzz.differential.case import Case, Sample
from fuzz.differential.estimate import Estimate
from fuzz.differential.growing import Grower
from fuzz.differential.oracle import Expectations, OpenCourseError, Oracle
from fuzz.differential.steps.registry import grow
from fuzz.differential.themes import random_theme
from fuzz.differential.values import extreme_value, random_value
from roundel.errors import InputError, ModelError
from roundel.ir import Model, Symbol, Tensor
from roundel.ir.dims import evaluate, symbols_in
from roundel.ops.core.linking import link
from roundel.passes.simplify import simplify


def random_case(seed: int) -> tuple[Case, Expectations]:
    g = Grower(np.random.default_rng(seed))
    dtype, lengths, taste, most_steps = random_theme(g)
    dynamic = g.pick(*[()] * 12, (0,), (0,), (1,), (1,), (0, 1), (1, 2))
    shape = [Symbol(f"n{axis}", n).dim if axis in dynamic else n for axis, n in enumerate(lengths)]
    x = g.input(dtype, shape)
    if g.chance(0.2):
        g.input(x.dtype, shape)
    x = grow(g, x, g.between(2, most_steps), taste)
    return _judgeable(Case(Model((g.graph(_outputs(g, x)), *g.subgraphs)), _samples(g)))


def _outputs(g: Grower, last: Tensor) -> list[Tensor]:
    """Most loose ends, and some tensors that are inputs, operands or outputs already."""
    read = {tensor for node in g.nodes for tensor in node.operands}
    made = {tensor: len(node.outputs) for node in g.nodes for tensor in node.outputs}
    loose = (tensor for tensor in g.known if tensor not in read and tensor is not last)
    ends = [tensor for tensor in loose if g.chance(0.9 / made.get(tensor, 1))]
    outputs = [last, *ends, *(g.pick(*g.known) for _ in range(g.pick(0, 0, 0, 1, 2)))]
    if constants := [t for node in g.nodes for t in node.operands if t.is_constant]:
        outputs += [g.pick(*constants)] * g.pick(*[0] * 30, 1, 2)
    return [outputs[number] for number in g.rng.permutation(len(outputs))]


def _other_length(g: Grower, symbol: Symbol) -> int:
    return g.pick(0, 1, 1, *(g.between(1, symbol.hint + 6) for _ in range(12)))


def _samples(g: Grower) -> list[Sample]:
    """The run that the graph was grown on, and others. One is extreme, and not the last."""
    symbols = sorted(symbols_in(dim for tensor in g.inputs for dim in tensor.shape))
    samples: list[Sample] = [[g.value(tensor) for tensor in g.inputs]]
    for draw in (random_value, extreme_value, random_value):
        varies = draw is random_value or g.chance(0.3)
        lengths = {s: _other_length(g, s) if varies else s.hint for s in symbols}
        shapes = (tuple(evaluate(dim, lengths) for dim in tensor.shape) for tensor in g.inputs)
        samples.append(
            [
                g.value(tensor) if tensor in g.pinned else draw(g.rng, tensor.dtype, shape)
                for tensor, shape in zip(g.inputs, shapes, strict=True)
            ]
        )
    return samples


def _judgeable(case: Case) -> tuple[Case, Expectations]:
    """Without the runs that the reference refuses, or whose course rounding decides."""
    graph, oracle, results = link(case.model), Oracle(), []
    for number, sample in enumerate(case.samples):
        try:
            # A session checks the shapes in subgraphs too, whether or not they will run.
            simplify(graph, [array.shape for array in sample])
            results.append(oracle.run(graph, list(map(Estimate.exactly, sample))))
        except (InputError, ModelError, OpenCourseError):
            return _judgeable(case.without_run(number))
    return case, results
