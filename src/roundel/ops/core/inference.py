"""Checks a graph and infers its shapes, so that nothing later has to trust the file.

One forward pass applies each operator's shape rule on symbolic dimensions, and can fold constants
as it goes. A tensor is undecided if its shape depends on data, or on a node that cannot run.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from roundel.errors import InputError, ModelError, UnsupportedError, located
from roundel.ir import Graph, Model, Node, Shape, Tensor
from roundel.ir.dims import format_shape, surely_differ
from roundel.ops import Operator, bind
from roundel.ops.control.control_flow import ControlFlow
from roundel.ops.control.ethos_u import is_ethos_u, scratch_tensors
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError
from roundel.ops.core.linking import Linker
from roundel.ops.core.node_shapes import fresh_symbol_prefix, output_shapes, shaped_outputs
from roundel.ops.core.shape_values import ShapeValues

#: Gives constants to take the place of a node's outputs, if it can.
Fold = Callable[[Operator, Sequence[Tensor]], Sequence[Tensor] | None]
#: Nodes that Roundel cannot run, each with what is lacking beyond the operator's name.
Obstacles = tuple[tuple[Node, str], ...]


@dataclass(frozen=True)
class Inference:
    #: The graph with inferred shapes. Undecided tensors keep what the file declares.
    graph: Graph
    #: Tensors whose shape depends on data, or on a node that Roundel cannot run.
    undecided: frozenset[Tensor]
    unsupported: Obstacles
    #: Whether every node, in the subgraphs too, has been checked and knows its shapes.
    is_complete: bool
    #: What has become of each tensor that is decided: itself with a shape, or a constant.
    tensors: Mapping[Tensor, Tensor]


def infer(
    graph: Graph, input_shapes: Sequence[Shape | None] | None = None, fold: Fold | None = None
) -> Inference:
    """Checks each node of a linked graph, from the given input shapes or the declared ones.

    None in place of one shape leaves it undecided.
    """
    return Inferrer(fold, "", {}).run(graph, input_shapes)


class Inferrer:
    """Infers one graph. Each subgraph gets an inferrer of its own."""

    def __init__(
        self, fold: Fold | None, caller: str, subgraph_obstacles: dict[Graph, Obstacles]
    ) -> None:
        self.fold = fold
        #: In a subgraph, the start of the name of every new symbol. Otherwise empty.
        self.caller = caller
        #: Caches each subgraph's unsupported nodes, which nested calls would find again and again.
        self.subgraph_obstacles = subgraph_obstacles
        self.symbol_prefixes = Counter[str]()
        self.inferred: dict[Tensor, Tensor] = {}
        self.undecided: set[Tensor] = set()
        self.unsupported: list[tuple[Node, str]] = []
        self.nodes: list[Node] = []
        self.shape_values = ShapeValues()
        self.is_complete = True

    def run(self, graph: Graph, input_shapes: Sequence[Shape | None] | None) -> Inference:
        if input_shapes is not None:
            for tensor, shape in zip(graph.inputs, input_shapes, strict=True):
                if shape is None:
                    self.undecided.add(tensor)
                else:
                    self.inferred[tensor] = replace(tensor, shape=shape)
        for position, declared in enumerate(graph.nodes):
            node = declared.rewired(self.inferred)
            with located(node):
                try:
                    self.add(node, position if node.origin is None else node.origin)
                    continue
                except UnsupportedError as error:
                    self.unsupported.append((node, error.problem))
                except ShapeUndecidedError:
                    pass
                self.leave_undecided(node)
        inferred = replace(replace(graph, nodes=()).rewired(self.inferred), nodes=tuple(self.nodes))
        undecided, unsupported = frozenset(self.undecided), tuple(self.unsupported)
        return Inference(inferred, undecided, unsupported, self.is_complete, self.inferred)

    def leave_undecided(self, node: Node) -> None:
        self.nodes.append(node)
        self.undecided.update(node.outputs)
        self.is_complete = False
        for subgraph in node.subgraphs:
            if subgraph not in self.subgraph_obstacles:
                inner = Inferrer(None, "", self.subgraph_obstacles).run(
                    subgraph, [None] * len(subgraph.inputs)
                )
                self.subgraph_obstacles[subgraph] = inner.unsupported
            self.unsupported += self.subgraph_obstacles[subgraph]

    def fold_outputs(
        self, operator: Operator, outputs: Sequence[Tensor]
    ) -> Sequence[Tensor] | None:
        if self.fold is None:
            return None
        try:
            constants = self.fold(operator, outputs)
            return (
                self.shape_values.propagate(operator, outputs) if constants is None else constants
            )
        except InputError:
            # A subgraph may never run, so its faults wait until it does.
            if self.caller:
                return None
            raise

    def add(self, node: Node, position: int) -> None:
        shapes_known = self.undecided.isdisjoint(node.operands)
        operator = bind(node, shapes_known=shapes_known)
        shapes: Sequence[InferredShape]
        prefix = f"{self.caller}node{position}"
        if not shapes_known:
            raise ShapeUndecidedError
        if node.output_shape_hints:
            shapes = output_shapes(operator)
        elif operator.unknown_shape_inputs:
            shapes = output_shapes(self.shape_values.with_symbolic_inputs(operator))
        elif isinstance(operator, ControlFlow):
            inner_prefix = fresh_symbol_prefix(node, prefix, self.symbol_prefixes)
            shapes, subgraphs = self.infer_control_flow(operator, f"{inner_prefix}_")
            node = replace(node, subgraphs=subgraphs)
        else:
            shapes = output_shapes(operator)
        outputs = shaped_outputs(node, shapes, prefix, self.symbol_prefixes)
        constants = self.fold_outputs(operator, outputs)
        self.inferred.update(zip(node.outputs, constants or outputs, strict=True))
        if constants is None:
            self.nodes.append(replace(node, outputs=outputs))

    def infer_control_flow(
        self, operator: ControlFlow, prefix: str
    ) -> tuple[Sequence[Shape], tuple[Graph, ...]]:
        subgraphs = list(operator.node.subgraphs)

        def infer_subgraph(number: int, shapes: Sequence[Shape] | None) -> Sequence[Shape] | None:
            with located(f"subgraph {subgraphs[number].name!r}"):
                inference = Inferrer(self.fold, prefix, self.subgraph_obstacles).run(
                    subgraphs[number], shapes
                )
            subgraphs[number] = inference.graph
            return [t.shape for t in inference.graph.outputs] if inference.is_complete else None

        shapes = operator.infer_graphs(infer_subgraph)
        if shapes is None:
            raise ShapeUndecidedError
        return shapes, tuple(subgraphs)


def check_model(model: Model) -> None:
    """Raises ModelError unless the model is wired properly and its declared shapes are right."""
    for graph in model.graphs:
        _check_wiring(graph)
    linker = Linker(model)
    # Other graphs get their input shapes from their callers, whatever they declare.
    for index in sorted(model.entry_points):
        graph = linker.link(index)
        for declared, node in zip(graph.nodes, infer(graph).graph.nodes, strict=True):
            for output, inferred in zip(declared.outputs, node.outputs, strict=True):
                if _contradicts(output.shape, inferred.shape):
                    raise ModelError(
                        f"{node}: the file claims the shape {format_shape(output.shape)}, "
                        f"but the inputs give {format_shape(inferred.shape)}"
                    )


def _contradicts(declared_shape: Shape, inferred: Shape) -> bool:
    # Converters write an empty shape where they do not know one, and [1] for a scalar.
    if not declared_shape or (declared_shape == (1,) and not inferred):
        return False
    return len(declared_shape) != len(inferred) or any(map(surely_differ, declared_shape, inferred))


def _check_wiring(graph: Graph) -> None:
    if len(set(graph.inputs)) < len(graph.inputs):
        raise ModelError("a tensor is listed twice among the inputs")
    ready = {*graph.inputs, *(t for t in graph.tensors if t.data is not None or t.is_variable)}
    for node in graph.nodes:
        for tensor in node.operands:
            if tensor not in ready and tensor not in scratch_tensors(node):
                raise ModelError(f"{node}: reads tensor {tensor}, which nothing has written yet")
        for tensor in node.outputs:
            if tensor in ready and not tensor.is_variable:
                raise ModelError(f"{node}: writes tensor {tensor}, which already has a value")
            ready.add(tensor)
    for tensor in graph.outputs:
        if tensor not in ready:
            # ONE and LiteRT both take such a model.
            warnings.warn(f"nothing writes the output {tensor}, so it is all zeros", stacklevel=1)


def describe_obstacles(obstacles: Iterable[tuple[Node, str]]) -> list[str]:
    """Returns one phrase for each kind of obstacle, with the nodes that have it."""
    kinds: dict[str, list[Node]] = {}
    for node, detail in obstacles:
        kinds.setdefault(f"{node.kind} {detail}".strip(), []).append(node)
    phrases = []
    for kind, nodes in kinds.items():
        where = f"node {nodes[0].origin}" if nodes[0].origin is not None else "one node"
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        phrases.append(f"{kind} ({where}{more})")
    return phrases


def raise_if_unsupported(obstacles: Iterable[tuple[Node, str]], remedy: str = "") -> None:
    """Raises one error that lists all the obstacles, if there are any."""
    obstacles = list(obstacles)
    for node, _ in obstacles:
        if is_ethos_u(node):
            raise UnsupportedError(
                f"{node}: Vela has compiled it to commands that only an Ethos-U NPU can run",
                remedy="use the model from before Vela, or write firmware with roundel export",
            )
    if phrases := describe_obstacles(obstacles):
        raise UnsupportedError(f"unsupported operators: {', '.join(phrases)}", remedy=remedy)
