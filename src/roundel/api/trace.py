"""Implements `roundel.trace`, which yields each operator's inputs and outputs as a model runs."""

from collections.abc import Iterator, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

from roundel.api.model import AnyModel, source_of
from roundel.ir import Array, Graph, Tensor
from roundel.ir.analysis import use_counts
from roundel.runtime.inputs import checked_inputs
from roundel.runtime.lazy_graph import LazyGraph


class TracedOperator(NamedTuple):
    """An operator that has just run. Its arrays are read-only."""

    op: str
    #: The name of its first output.
    name: str
    options: Mapping[str, Any]
    #: Includes constants. None stands for an omitted optional input, or for a variable.
    inputs: tuple[Array | None, ...]
    outputs: tuple[Array, ...]


def trace(model: AnyModel, *inputs: Any) -> Iterator[TracedOperator]:
    """Runs the model in the reference engine, and yields each operator of its main graph."""
    lazy_graph = LazyGraph(source_of(model), float_io=False)
    arrays = checked_inputs(lazy_graph.interface.inputs, inputs)
    lazy_graph.check_shapes([array.shape for array in arrays])
    return _operators(lazy_graph.graph, arrays)


def _operators(graph: Graph, arrays: list[Array]) -> Iterator[TracedOperator]:
    from roundel import reference

    computed = reference.trace(graph, arrays)
    remaining_uses = use_counts(graph.nodes)
    live: dict[Tensor, Array] = {}

    def advance(count: int) -> None:
        for tensor, value in islice(computed, count):
            live[tensor] = value.view()
            live[tensor].flags.writeable = False

    advance(len(graph.inputs))
    for node in graph.nodes:
        advance(len(node.outputs))
        yield TracedOperator(
            node.custom_code or node.op,
            node.outputs[0].name if node.outputs else "",
            MappingProxyType(dict(node.options.fields) if node.options else {}),
            tuple(None if t is None else live.get(t, t.value) for t in node.inputs),
            tuple(live[tensor] for tensor in node.outputs),
        )
        remaining_uses.subtract(node.operands)
        for tensor in (*node.operands, *node.outputs):
            if not remaining_uses[tensor]:
                live.pop(tensor, None)
