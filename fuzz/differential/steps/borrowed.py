"""Any other operator, from the strategies of the tests, with buffers of the arena around it."""

from dataclasses import replace

from fuzz.differential.estimate import Estimate
from fuzz.differential.growing import Grower, need
from fuzz.differential.steps.layers import ints
from fuzz.differential.steps.registry import Kind, step
from roundel.ir import DType, Tensor
from roundel.ir.dims import is_static
from tests.support.cases import FAMILIES, examples


@step(Kind.BORROWED, 0.7)
def borrowed(g: Grower, _: Tensor) -> Tensor:
    need(not g.depth)
    ((model, values),) = examples(FAMILIES[g.pick(*sorted(FAMILIES))], 1, g.between(0, 2**32))
    graph = model.main
    need(len(model.graphs) == 1 and all(t.dtype is not DType.STRING for t in graph.tensors))
    need(all(is_static(t.shape) for t in graph.tensors))
    renamed = {tensor: replace(tensor, name=g.name()) for tensor in graph.tensors}
    for tensor, value in zip(graph.inputs, values, strict=True):
        x = g.given(tensor, Estimate.exactly(value))
        g.pinned.add(x)
        if x.rank and g.chance(0.5):
            x = g.add("REVERSE_V2", g.add("REVERSE_V2", x, ints(0)), ints(0))
        renamed[tensor] = x
    return g.pick(*g.append(*(replace(n, origin=None) for n in graph.rewired(renamed).nodes)))
