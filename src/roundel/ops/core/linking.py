"""Makes one graph of a model stand alone, with its subgraphs in its nodes and its state explicit.

Afterwards constants have plain types, and a variable is touched only as one of an operator's
`state_inputs`. So nothing that reorders or fuses pure operators need know about state.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from roundel.errors import ModelError, RoundelError, located
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops.control.hash_tables import ConstantTables
from roundel.ops.control.variables import VarHandle
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.registry import declaration_of, make_node
from roundel.ops.core.strictness import mark_if_strict

MAX_NESTING = 16
#: Each use of a subgraph is checked and compiled on its own, so a small file could take hours.
MAX_CALLED_NODES = 200_000


def link(model: Model, index: int = 0) -> Graph:
    """Returns the graph as the engines run it, with its composite operators inlined."""
    # Inlining builds and infers nodes, and both of those need this module.
    from roundel.ops.composite.inlining import fully_inlined

    return mark_if_strict(Linker(fully_inlined(model)).link(index))


def link_node(node: Node) -> Node:
    """Returns a node as linking would leave it, so that it can be checked alone."""
    has_state = declaration_of(node).state_inputs
    if not has_state and not any(t.is_variable or t.decoded is not t for t in node.operands):
        return without_fused_tanh(node)[0]
    graph = mark_if_strict(Linker(Model((Graph((), node.outputs, (node,)),))).link(0))
    return next(linked for linked in graph.nodes if linked.op == node.op)


def _variable(key: str, like: Tensor, *, with_data: bool = True) -> Tensor:
    value = like.value if with_data else None
    data = None if value is None else Tensor.constant("", value).data
    shape = shape_hint(like.shape)
    return Tensor(like.name, like.dtype, shape, like.quantization, data, True, state_key=key)


def _zeros(tensor: Tensor) -> Tensor:
    if tensor.dtype is DType.STRING:
        raise ModelError(f"nothing writes the output {tensor}")
    return replace(tensor, shape=tensor.static_shape, data=np.zeros(tensor.size_in_bytes, np.uint8))


def subgraph_indices(node: Node) -> list[int]:
    """Returns the numbers of the model's graphs that a node calls, as it declares them."""
    fields = node.options.fields if node.options else {}
    return [int(fields[name]) for name in declaration_of(node).subgraph_options if name in fields]


class Linker:
    """Links the graphs of one model, each once however many nodes call it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.resources = _resources(model)
        self.tables = ConstantTables(model)
        #: Each graph with the depth and the number of nodes below it.
        self.linked: dict[int, tuple[Graph, int, int]] = {}

    def _expect_graph(self, index: int) -> None:
        if not 0 <= index < len(self.model.graphs):
            raise ModelError(
                f"it runs subgraph {index}, but the model has {len(self.model.graphs)}"
            )

    def with_body(self, node: Node) -> Node:
        """Puts the subgraph that a node's `body_option` names among its extras."""
        option = declaration_of(node).body_option
        if not option or not node.options or option not in node.options.fields:
            return node
        index = int(node.options.fields[option])
        with located(node):
            self._expect_graph(index)
        return replace(node, extras={**node.extras, "body": self.model.graphs[index]})

    def link(self, index: int, callers: tuple[int, ...] = ()) -> Graph:
        self._expect_graph(index)
        if index in callers:
            raise ModelError(f"subgraph {index} runs itself")
        if index not in self.linked and len(callers) <= MAX_NESTING:
            self.linked[index] = self._with_subgraphs(index, callers)
        if index not in self.linked or len(callers) + self.linked[index][1] > MAX_NESTING:
            raise ModelError(f"subgraphs nest deeper than the limit of {MAX_NESTING}")
        return self.linked[index][0]

    def _with_subgraphs(self, index: int, callers: tuple[int, ...]) -> tuple[Graph, int, int]:
        graph = _StateRewrite(index, self.resources).rewrite(
            self.tables.bound(self.model.graphs[index])
        )
        nodes, depth, called = [], 0, 0
        for node in graph.nodes:
            names = declaration_of(node).subgraph_options
            if names and node.options and set(names) <= node.options.fields.keys():
                numbers = subgraph_indices(node)
                with located(node):
                    subgraphs = tuple(self.link(n, (*callers, index)) for n in numbers)
                node = replace(node, subgraphs=subgraphs)
                for subgraph, below, nested in map(self.linked.__getitem__, numbers):
                    depth, called = max(depth, below + 1), called + nested + len(subgraph.nodes) + 1
            nodes.append(self.with_body(node))
        if called > MAX_CALLED_NODES:
            raise ModelError(f"its calls come to more than the limit of {MAX_CALLED_NODES:,} nodes")
        return replace(graph, nodes=tuple(nodes)), depth, called


def without_fused_tanh(node: Node) -> list[Node]:
    """Splits off a fused TANH, so that every fused activation that operators see is a clamp."""
    options, field = node.options, "fused_activation_function"
    if options is None or options.fields.get(field) != Activation.TANH or len(node.outputs) != 1:
        return [node]
    (output,) = node.outputs
    if not issubclass(declaration_of(node), Activated) or output.dtype is not DType.FLOAT32:
        return [node]
    linear = replace(output, is_variable=False)
    unfused = options.updated({field: Activation.NONE})
    tanh = Node("TANH", (linear,), (output,), origin=node.origin)
    return [replace(node, outputs=(linear,), options=unfused), tanh]


def _resources(model: Model) -> dict[Tensor, Tensor]:
    """Maps each resource handle to a variable, with the type and shape assigned or read."""
    nodes = model.all_nodes
    keys: dict[Tensor, str] = {}
    for node in nodes:
        if node.op == VarHandle.name:
            with located(node):
                handle = VarHandle(node)
            keys[handle.output] = handle.key
    values: dict[str, list[Tensor]] = {}
    for node in nodes:
        first_input = next(iter(node.operands), None)
        if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE") and first_input in keys:
            values.setdefault(keys[node.operands[0]], []).extend(node.outputs + node.operands[1:])
    variables = {
        # A constant's shape can be trusted, and an empty one may only mean that it is unknown.
        key: _variable(key, max(uses, key=lambda t: (t.data is not None, t.rank)), with_data=False)
        for key, uses in values.items()
        if uses and all(tensor.dtype is not DType.RESOURCE for tensor in uses)
    }
    return {handle: variables[key] for handle, key in keys.items() if key in variables}


class _StateRewrite:
    """Makes each access to a variable a READ_VARIABLE, an ASSIGN_VARIABLE or a state input."""

    def __init__(self, index: int, resources: dict[Tensor, Tensor]) -> None:
        self.index = index
        self.resources = resources
        self.variables: dict[Tensor, Tensor] = {}
        self.nodes: list[Node] = []

    def rewrite(self, graph: Graph) -> Graph:
        tensors = graph.tensors
        decoded = {t: t.decoded for t in tensors if t.decoded is not t}
        graph = graph.rewired(decoded) if decoded else graph
        for number, tensor in enumerate(decoded.get(t, t) for t in tensors):
            if tensor.is_variable:
                plain = replace(tensor, is_variable=False)
                self.variables[tensor] = _variable(f"{self.index}:{number}", plain)
        inputs = tuple(map(self.plain, graph.inputs))
        self.assign(graph.inputs, inputs, None)
        for position, node in enumerate(graph.nodes):
            if node.op != VarHandle.name or node.outputs[0] not in self.resources:
                for part in without_fused_tanh(node):
                    self.add(part, f"{self.index}:node{position}")
        written = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
        outputs = tuple(
            self.read(t, None) if t in written or t.is_variable or t.data is not None else _zeros(t)
            for t in graph.outputs
        )
        return Graph(inputs, outputs, tuple(self.nodes), graph.name)

    def plain(self, tensor: Tensor) -> Tensor:
        return replace(tensor, is_variable=False, data=None) if tensor in self.variables else tensor

    def assign(
        self, named: tuple[Tensor, ...], values: tuple[Tensor, ...], origin: int | None
    ) -> None:
        for tensor, value in zip(named, values, strict=True):
            if tensor in self.variables:
                node = make_node("ASSIGN_VARIABLE", [self.variables[tensor], value])
                self.nodes.append(replace(node, origin=origin))

    def read(self, tensor: Tensor, origin: int | None) -> Tensor:
        if tensor not in self.variables:
            return tensor
        node = make_node("READ_VARIABLE", [self.variables[tensor]], self.plain(tensor))
        self.nodes.append(replace(node, origin=origin))
        return node.outputs[0]

    def add(self, node: Node, key: str) -> None:
        declaration = declaration_of(node)
        if not declaration.state_inputs and self.variables.keys().isdisjoint(
            (*node.inputs, *node.outputs)
        ):
            self.nodes.append(node)
            return
        names = list(declaration.declared_inputs) if declaration.state_inputs else []
        updated = {names.index(name) for name in declaration.state_inputs}
        inputs: list[Tensor | None] = []
        for number, tensor in enumerate(node.inputs):
            if tensor is None or number not in updated:
                inputs.append(tensor and self.read(tensor, node.origin))
                continue
            if declaration.promotes_state and tensor not in self.variables:
                self.variables[tensor] = _variable(f"{key}:{number}", tensor)
                if tensor.data is None:
                    self.assign((tensor,), (tensor,), node.origin)
            inputs.append(self.variables.get(tensor) or self.resources.get(tensor, tensor))
        # Inference will say what is wrong with a node that cannot be bound.
        with suppress(RoundelError):
            if len(inputs) < len(names) and (hidden := declaration(node).hidden_state()):
                hidden.check_limits()
                key = hidden.state_key or key
                inputs += [*[None] * (len(names) - len(inputs) - 1), _variable(key, hidden)]
        outputs = tuple(map(self.plain, node.outputs))
        self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))
        self.assign(node.outputs, outputs, node.origin)
