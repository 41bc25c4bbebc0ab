"""Decides which tensors the samples can calibrate, among those of all the model's graphs."""

from roundel.data import Dataset
from roundel.evaluation.subgraphs import (
    activations,
    callees,
    probed_graphs,
    variable_uses,
)
from roundel.formats.flatbuffer.calls import called_graphs
from roundel.ir import DType, Model, Node, Tensor
from roundel.ir.analysis import downstream
from roundel.quantization.calibration.ranges import Ranges
from roundel.quantization.floats import floats_in, is_constant


def float_activations(model: Model, data: Dataset | None = None) -> list[Tensor]:
    """Returns the float activations of the main graph, of its subgraphs and of the signatures.

    With `data`, it leaves out the signatures that have none, and whatever is computed from the
    variables that those would have written.
    """
    entries = running = model.entry_points
    if data is not None and len(entries) > 1:
        keys = {key for key, _ in next(iter(data)).calls}
        given = {0, *(signature.graph for signature in model.signatures if signature.key in keys)}
        running = [index for index in entries if index in given or not model.graphs[index].inputs]
    found = (tensor for graph in probed_graphs(model, running) for tensor in activations(graph))
    stale = _stale_tensors(model, set(entries) - set(running))
    return [t for t in dict.fromkeys(found) if t.dtype is DType.FLOAT32 and t not in stale]


def unobserved_nodes(model: Model, ranges: Ranges) -> dict[Node, str]:
    """Returns the nodes of the graphs in which calibration saw nothing computed, with the cause."""
    keys = {signature.graph: signature.key for signature in model.signatures}
    found: dict[Node, str] = {}
    for index, graph in enumerate(model.graphs[1:], 1):
        computed = floats_in([tensor for node in graph.nodes for tensor in node.outputs])
        if computed and ranges.keys().isdisjoint(computed):
            cause = "calibration did not reach its subgraph"
            cause = f"signature {keys[index]!r} has no data" if index in keys else cause
            found |= dict.fromkeys(graph.nodes, cause)
    return found


def _stale_tensors(model: Model, idle: set[int]) -> set[Tensor]:
    """Returns the tensors that depend on a variable which one of the idle graphs computes."""
    stale: set[Tensor] = set()
    pending = [tensor for index in idle for tensor in activations(model.graphs[index])]
    uses = [use for graph in model.graphs for use in variable_uses(graph)] if idle else []
    while uses and not stale.issuperset(pending):
        for graph in model.graphs:
            stale |= downstream(graph, [*pending, *stale])
        names = {
            name
            for name, node in uses
            if any(tensor in stale and not is_constant(tensor) for tensor in node.operands[1:])
        }
        pending = [tensor for name, node in uses if name in names for tensor in node.outputs]
        calls = [
            node
            for graph in model.graphs
            for node in graph.nodes
            if callees(node) and not stale.isdisjoint(node.operands)
        ]
        pending += (t for index in called_graphs(model, calls) for t in model.graphs[index].inputs)
    return stale
