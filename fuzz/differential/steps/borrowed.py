"""Adds any other operator from the tests' Hypothesis strategies, between buffers of the arena."""

from dataclasses import replace

from fuzz.differential.bounded_value import BoundedValue
from fuzz.differential.generator import GraphGenerator, require
from fuzz.differential.steps.layers import ints
from fuzz.differential.steps.registry import StepKind, step
from roundel.ir import DType, Tensor
from roundel.ir.dims import is_static
from tests.support.cases import FAMILIES, examples


@step(StepKind.BORROWED, 0.7)
def borrowed(g: GraphGenerator, _: Tensor) -> Tensor:
    require(not g.depth)
    ((model, values),) = examples(FAMILIES[g.pick(*sorted(FAMILIES))], 1, g.between(0, 2**32))
    graph = model.main
    require(len(model.graphs) == 1 and all(t.dtype is not DType.STRING for t in graph.tensors))
    require(all(is_static(t.shape) for t in graph.tensors))
    renamed = {tensor: replace(tensor, name=g.name()) for tensor in graph.tensors}
    for tensor, value in zip(graph.inputs, values, strict=True):
        x = g.add_input(tensor, BoundedValue.exactly(value))
        g.pinned.add(x)
        if x.rank and g.chance(0.5):
            x = g.add("REVERSE_V2", g.add("REVERSE_V2", x, ints(0)), ints(0))
        renamed[tensor] = x
    return g.pick(*g.append(*(replace(n, origin=None) for n in graph.rewired(renamed).nodes)))
