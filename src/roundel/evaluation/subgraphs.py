"""Answers questions about a model's graphs: which node runs which, and what they share."""

from collections.abc import Iterable, Iterator

from roundel.formats.flatbuffer.calls import called_graphs
from roundel.ir import Graph, Model, Node, Tensor
from roundel.ops.control.control_flow import CallGraph, If, While
from roundel.ops.control.variables import VarHandle
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.ops.core.linking import subgraph_indices


def constant_tensors(graph: Graph) -> set[Tensor]:
    """Returns the constants, and the tensors that nodes compute from constants alone."""
    constants = {t for t in graph.tensors if t.data is not None and not t.is_variable}
    for node in graph.nodes:
        if node.operands and constants.issuperset(node.operands) and not node.subgraphs:
            constants.update(() if callees(node) else node.outputs)
    return constants


def activations(graph: Graph) -> list[Tensor]:
    """Returns the inputs, and the numeric tensors that are not computed from constants alone."""
    constants = constant_tensors(graph)
    computed = (t for node in graph.nodes for t in node.outputs if t not in constants)
    found = dict.fromkeys([*graph.inputs, *computed])
    return [tensor for tensor in found if tensor.dtype in MOVABLE_TYPES and not tensor.is_variable]


def callees(node: Node) -> list[int]:
    """Returns the numbers of the graphs that a WHILE, an IF or a CALL runs, as it declares them."""
    return subgraph_indices(node) if node.op in (While.name, If.name, CallGraph.name) else []


def arguments_of(node: Node) -> tuple[Tensor, ...]:
    """Returns the operands that a control-flow node passes to its subgraphs."""
    return node.operands[1:] if node.op == If.name else node.operands


def is_replayable(model: Model, node: Node) -> bool:
    """Whether the node has subgraphs whose results follow from its operands alone."""
    if not callees(node):
        return False
    graphs = (model.graphs[index] for index in called_graphs(model, [node]))
    return not any(
        inner.op == VarHandle.name or any(tensor.is_variable for tensor in inner.operands)
        for graph in graphs
        for inner in graph.nodes
    )


def probed_graphs(model: Model, entries: Iterable[int]) -> list[Graph]:
    """Returns some entry points' graphs, and the subgraphs of theirs that a probe can look into."""
    numbers = dict.fromkeys(entries)
    calls = [n for index in numbers for n in model.graphs[index].nodes if is_replayable(model, n)]
    numbers |= dict.fromkeys(sorted(called_graphs(model, calls)))
    return [model.graphs[index] for index in numbers]


def variable_uses(graph: Graph) -> Iterator[tuple[str, Node]]:
    """Yields each node that reads or assigns a resource variable, after the variable's name."""
    names: dict[Tensor, str] = {}
    for node in graph.nodes:
        if node.op == VarHandle.name:
            handle = VarHandle(node)
            names[handle.output] = handle.key
        elif node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE") and node.operands[0] in names:
            yield names[node.operands[0]], node
