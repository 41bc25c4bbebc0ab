"""From a model's graph to one whose every shape is a number, or a refusal that says why not."""

from typing import NamedTuple

from roundel.compiler.pipeline import without_kernels
from roundel.errors import UnsupportedError
from roundel.ir import DType, Graph
from roundel.ir.dims import format_shape, is_static
from roundel.ops.inference import refuse
from roundel.passes.simplify import simplify


class StaticGraph(NamedTuple):
    graph: Graph
    #: What was assumed to make it so.
    notes: list[str]


def static_graph(graph: Graph) -> StaticGraph:
    """Takes a linked graph."""
    notes = [
        f"Input {t.name!r:.80} has dynamic lengths, and is fixed at {format_shape(t.static_shape)}."
        for t in graph.inputs
        if not is_static(t.shape)
    ]
    inference = simplify(graph, [tensor.static_shape for tensor in graph.inputs])
    refuse([*inference.unsupported, *((n, "") for n in without_kernels(inference.graph))])
    if not inference.is_complete or DType.STRING in (t.dtype for t in graph.inputs):
        raise UnsupportedError("the model's shapes depend on its data")
    return StaticGraph(inference.graph, notes)
