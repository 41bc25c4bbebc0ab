"""Inlines STABLEHLO_COMPOSITE's subgraphs, and the definitions of `Composite` operators.

The outputs of an inlined node stay the same objects, and the new nodes cite it as their origin.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from roundel.errors import UnsupportedError, located
from roundel.ir import Graph, Model, Node, Symbol, Tensor
from roundel.ir.dims import size_hint
from roundel.ops.composite.base import Composite
from roundel.ops.composite.stablehlo_case import without_cases
from roundel.ops.control.control_flow import CompositeCall, StablehloWhile, While
from roundel.ops.core.checks import has_scale
from roundel.ops.core.declaration import Operator
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import Linker, subgraph_indices
from roundel.ops.core.registry import bind, declaration_of, make_node
from roundel.ops.core.shapes import with_minus_ones

#: Says whether the nodes of an operator are to be inlined.
Selector = Callable[[type[Operator]], bool]

_INLINED = (Composite, CompositeCall, StablehloWhile)
#: A model is linked several times, and must have the same tensors each time.
_FULLY_INLINED: WeakKeyDictionary[Model, Model] = WeakKeyDictionary()


def fully_inlined(model: Model) -> Model:
    result = _FULLY_INLINED.get(model) or inlined(without_cases(model), lambda _: True)
    if result is not model:
        _FULLY_INLINED[model] = result
    return result


def inlined(model: Model, selects: Selector) -> Model:
    """Inlines the selected nodes in every graph that runs. A node that is unsupported stays.

    Graphs keep their numbers, even if nothing calls them any more.
    """
    nodes = {node.kind: node for node in model.all_nodes}
    kinds = {
        kind
        for kind, node in nodes.items()
        if issubclass(declaration := declaration_of(node), _INLINED) and selects(declaration)
    }
    if not kinds:
        return model
    graphs, linker = list(model.graphs), Linker(model)
    entries = set(model.entry_points)
    for index in entries:
        # This refuses calls that are cyclic, too deep or too many.
        linker.link(index)
    pending, running = list(entries), set(entries)
    while pending:
        index = pending.pop()
        graphs[index] = _with_nodes(graphs[index], _without_calls(model, graphs[index], kinds))
        called = {
            number for node in graphs[index].nodes for number in subgraph_indices(node)
        } - running
        running |= called
        pending += called
    linker = Linker(replace(model, graphs=tuple(graphs)))
    for index in sorted(running):
        graphs[index] = _with_nodes(graphs[index], _with_definitions(linker, index, kinds))
    return model if tuple(graphs) == model.graphs else replace(model, graphs=tuple(graphs))


def _with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    listed = tuple(nodes)
    return graph if listed == graph.nodes else replace(graph, nodes=listed)


def _without_calls(model: Model, graph: Graph, kinds: set[str]) -> Iterator[Node]:
    for node in graph.nodes:
        if node.kind not in kinds or not (callees := subgraph_indices(node)):
            yield node
        elif node.op == StablehloWhile.name:
            options = dict(zip(While.subgraph_options, callees, strict=True))
            yield replace(
                make_node(While.name, node.inputs, *node.outputs, **options), origin=node.origin
            )
        else:
            callee = model.graphs[callees[0]]
            with located(node):
                CompositeCall(replace(node, subgraphs=(callee,))).check_interfaces()
            inner = _with_nodes(callee, _without_calls(model, callee, kinds))
            yield from (replace(part, origin=node.origin) for part in _called(inner, node))


def _called(graph: Graph, call: Node) -> Iterator[Node]:
    """Yields a copy of the graph's nodes that has the call's inputs and outputs."""
    pairs = list(zip(graph.inputs, call.operands, strict=True))
    # A subgraph takes its shapes from its caller, whatever it declares.
    is_resized = any(with_minus_ones(a.shape) != with_minus_ones(b.shape) for a, b in pairs)
    prefix = call.outputs[0].name if call.outputs else graph.name

    def copy(tensor: Tensor) -> Tensor:
        name, shape = f"{prefix}/{tensor.name}", tensor.shape
        if is_resized and not tensor.is_variable:
            shape = tuple(Symbol(f"{name}_{n}", size_hint(d)).dim for n, d in enumerate(shape))
        return replace(tensor, name=name, shape=shape)

    copies = {t: copy(t) for node in graph.nodes for t in node.outputs}
    nodes: list[Node] = []
    for parameter, argument in pairs:
        if _same_scales(parameter, argument):
            copies[parameter] = argument
        else:
            # The stored values are passed, and mean what the subgraph says that they mean.
            copies[parameter] = copy(parameter)
            nodes.append(make_node("CAST", [argument], copies[parameter]))
    nodes += (node.rewired(copies) for node in graph.nodes)
    return _writing(call.outputs, nodes, [copies.get(t, t) for t in graph.outputs])


def _same_scales(a: Tensor, b: Tensor) -> bool:
    if not (has_scale(a) and has_scale(b)):
        return not has_scale(a)
    return a.scales.tolist() == b.scales.tolist() and a.zero_point == b.zero_point


def _writing(
    outputs: Sequence[Tensor], nodes: Sequence[Node], results: Sequence[Tensor]
) -> Iterator[Node]:
    """Makes the nodes write each result to its output, by a CAST where it needs a copy."""
    computed = {tensor for node in nodes for tensor in node.outputs}
    renamed: dict[Tensor, Tensor] = {}
    copies = []
    for result, output in zip(results, outputs, strict=True):
        if result in computed and result not in renamed and _same_scales(result, output):
            renamed[result] = output
        else:
            copies.append(make_node("CAST", [result], output))
    return (node.rewired(renamed) for node in (*nodes, *copies))


def _with_definitions(linker: Linker, index: int, kinds: set[str]) -> Iterator[Node]:
    nodes = linker.model.graphs[index].nodes
    shaped = infer(linker.link(index)).tensors if any(n.kind in kinds for n in nodes) else {}
    for node in nodes:
        parts = [node]
        if node.kind in kinds and issubclass(declaration_of(node), Composite):
            stand_ins = {t: shaped.get(t, t.decoded) for t in node.operands}
            # Inference reports an unsupported node, along with all the others.
            with suppress(UnsupportedError), located(node):
                operator = bind(linker.with_body(node).rewired(stand_ins))
                assert isinstance(operator, Composite)
                built, results, _ = operator.definition()
                real = {new: old for old, new in stand_ins.items()}
                parts = [part.rewired(real) for part in _writing(node.outputs, built, results)]
        yield from (part if part is node else replace(part, origin=node.origin) for part in parts)
