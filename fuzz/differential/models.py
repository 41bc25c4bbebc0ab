"""From a seed to a case."""

import numpy as np

from fuzz.differential import steps  # noqa: F401 (they register themselves)
from fuzz.differential.case import Case, Sample
from fuzz.differential.estimate import Estimate
from fuzz.differential.growing import F32, Grower
from fuzz.differential.oracle import Expectations, OpenCourseError, Oracle
from fuzz.differential.steps.layers import CHANNELS
from fuzz.differential.steps.registry import Kind, grow
from fuzz.differential.values import extreme_value, random_value
from roundel.errors import InputError, ModelError
from roundel.ir import Dim, DType, Model, Symbol, Tensor
from roundel.ir.dims import evaluate, symbols_in
from roundel.ops.linking import link

_TYPES = [F32] * 7 + [DType.INT8] * 7 + [DType.UINT8, DType.INT16] * 2 + [DType.INT32, DType.BOOL]


def random_case(seed: int, most_steps: int = 10) -> tuple[Case, Expectations]:
    g = Grower(np.random.default_rng(seed))
    # A model that has few kinds of steps has longer runs of each.
    taste = {kind: g.pick(0.1, 1, 1, 3) for kind in Kind}
    shape = _shape(g)
    x = g.input(g.pick(*_TYPES), shape)
    if g.chance(0.2):
        g.input(x.dtype, shape)
    x = grow(g, x, g.between(2, most_steps), taste)
    return _judgeable(Case(Model((g.graph(_outputs(g, x)), *g.subgraphs)), _samples(g)))


def _shape(g: Grower) -> list[Dim]:
    batch, channels, side = g.pick(1, 1, 1, 2, 3), g.pick(*CHANNELS), g.pick(6, 12, 12, 24, 24)
    lengths = g.pick(
        *[[batch, g.between(1, side), g.between(1, side), channels]] * 12,
        *[[batch, g.between(1, 2 * side), channels]] * 5,
        [g.between(1, side), channels],
        [g.between(1, 4) for _ in range(g.pick(0, 1, 5))],
        [1, g.between(60, 96), g.between(60, 96), g.pick(3, 8)],
    )
    dynamic = g.pick(*[()] * 9, (0,), (0,), (1,), (1,), (0, 1), (1, 2))
    return [Symbol(f"n{axis}", n).dim if axis in dynamic else n for axis, n in enumerate(lengths)]


def _outputs(g: Grower, last: Tensor) -> list[Tensor]:
    """Nearly every loose end, and some tensors that are inputs, operands or outputs already."""
    read = {tensor for node in g.nodes for tensor in node.operands}
    ends = [t for t in g.known if t not in read and t is not last and g.chance(0.9)]
    outputs = [last, *ends, *(g.pick(*g.known) for _ in range(g.pick(0, 0, 0, 1, 2)))]
    if constants := [t for node in g.nodes for t in node.operands if t.is_constant]:
        outputs += [g.pick(*constants)] * g.pick(*[0] * 30, 1, 2)
    return [outputs[number] for number in g.rng.permutation(len(outputs))]


def _other_length(g: Grower, symbol: Symbol) -> int:
    return g.pick(0, 1, 1, *(g.between(1, symbol.example + 6) for _ in range(12)))


def _samples(g: Grower) -> list[Sample]:
    """The run that the graph was grown on, and others. One is extreme, and not the last."""
    symbols = sorted(symbols_in(dim for tensor in g.inputs for dim in tensor.shape))
    samples: list[Sample] = [[g.value(tensor) for tensor in g.inputs]]
    for draw in (random_value, extreme_value, random_value):
        varies = draw is random_value or g.chance(0.3)
        lengths = {s: _other_length(g, s) if varies else s.example for s in symbols}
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
            results.append(oracle.run(graph, list(map(Estimate.exactly, sample))))
        except (InputError, ModelError, OpenCourseError):
            return _judgeable(case.without_run(number))
    return case, results
