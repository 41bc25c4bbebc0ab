"""Finds the junctions: the places where one stored value is written and read by several graphs.

A loop variable is one: the WHILE's operand and result, an input of both subgraphs and an output of
the body must all have one type and scale. So are a branch's arguments and results, and a variable.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from roundel.evaluation.subgraphs import arguments_of, callees, variable_uses
from roundel.formats.flatbuffer.calls import called_graphs
from roundel.ir import DType, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import declaration_of
from roundel.ops.control.control_flow import If, While
from roundel.ops.tensor.creation import ShapeQuery
from roundel.quantization.mixed_precision.precisions import Precision

Member = TypeVar("Member", bound=Hashable)


class DisjointSets(Generic[Member]):
    """A union-find structure, in which anything not yet joined is a set of its own."""

    def __init__(self) -> None:
        self._sets: dict[Member, list[Member]] = {}

    def members(self, member: Member) -> list[Member]:
        return self._sets.get(member) or [member]

    def leader(self, member: Member) -> Member:
        return self.members(member)[0]

    def join(self, members: Iterable[Member]) -> None:
        distinct = {self.leader(member): self.members(member) for member in members}
        largest = max(distinct.values(), key=len, default=[])
        for other in distinct.values():
            if other is not largest:
                self._sets.update(dict.fromkeys([largest[0], *other], largest))
                largest += other


@dataclass(eq=False)
class Junction:
    #: The tensors whose values arrive, and those that the junction defines.
    sources: list[Tensor] = field(default_factory=list)
    sinks: list[Tensor] = field(default_factory=list)
    is_variable: bool = False
    #: Whether it is a port of a signature too, so that it keeps its type.
    is_public: bool = False


class Junctions:
    """A model's junctions of float32, and the nodes and subgraphs that meet at them."""

    def __init__(self, model: Model) -> None:
        #: For each control-flow or variable node, the junction of each operand, if it has one.
        self.operands: dict[Node, list[Junction | None]] = {}
        self.results: dict[Node, list[Junction | None]] = {}
        #: The same for the inputs and the outputs of each subgraph, by its number.
        self.inputs: dict[int, list[Junction | None]] = {}
        self.outputs: dict[int, list[Junction | None]] = {}
        self._ports = DisjointSets[Hashable]()
        self._junctions: dict[Hashable, Junction] = defaultdict(Junction)
        calls = {
            node: numbers
            for graph in model.graphs
            for node in graph.nodes
            if (numbers := callees(node))
        }
        called_graphs(model, calls)
        for node, numbers in calls.items():
            self._join_ports(node, numbers)
        for node, numbers in calls.items():
            skipped: list[Junction | None] = [None] if node.op == If.name else []
            self.operands[node] = skipped + self._add(arguments_of(node), numbers[0], "in", True)
            self.results[node] = self._add(node.outputs, numbers[-1], "out", False)
        for number in dict.fromkeys(number for numbers in calls.values() for number in numbers):
            self.inputs[number] = self._add(model.graphs[number].inputs, number, "in", False)
            self.outputs[number] = self._add(model.graphs[number].outputs, number, "out", True)
        for number in self.inputs.keys() & model.entry_points:
            for junction in filter(None, [*self.inputs[number], *self.outputs[number]]):
                junction.is_public = True
        for name, node in (use for graph in model.graphs for use in variable_uses(graph)):
            self.operands[node] = [None, *self._add(node.operands[1:], name, "value", True)]
            self.results[node] = self._add(node.outputs, name, "value", False)
            for junction in self.of(node):
                junction.is_variable = True

    def __iter__(self) -> Iterator[Junction]:
        return iter(self._junctions.values())

    def of(self, node: Node) -> list[Junction]:
        return list(filter(None, [*self.operands[node], *self.results[node]]))

    def _join_ports(self, node: Node, numbers: list[int]) -> None:
        for place in range(max(len(node.operands), len(node.outputs))):
            inputs = [(number, "in", place) for number in numbers]
            if node.op == While.name:
                self._ports.join([*inputs, (numbers[1], "out", place)])
            else:
                self._ports.join(inputs)
                self._ports.join((number, "out", place) for number in numbers)

    def _add(
        self, tensors: Iterable[Tensor], owner: int | str, side: str, are_sources: bool
    ) -> list[Junction | None]:
        found: list[Junction | None] = []
        for place, tensor in enumerate(tensors):
            junction = None
            if tensor.dtype is DType.FLOAT32:
                junction = self._junctions[self._ports.leader((owner, side, place))]
                (junction.sources if are_sources else junction.sinks).append(tensor)
            found.append(junction)
        return found


def nodes_under(model: Model, node: Node) -> list[Node]:
    """Returns the nodes of a control-flow node's subgraphs, at any depth."""
    numbers = sorted(called_graphs(model, [node])) if callees(node) else ()
    return [inner for number in numbers for inner in model.graphs[number].nodes]


def with_subgraphs(model: Model, overrides: Mapping[Node, Precision]) -> dict[Node, Precision]:
    """Extends the precision given to a control-flow node to its subgraphs' other nodes."""
    inherited = {
        inner: precision
        for node, precision in overrides.items()
        for inner in nodes_under(model, node)
    }
    return inherited | dict(overrides)


def loop_control(model: Model) -> dict[Node, str]:
    """Returns the nodes whose rounding could change a loop's length, or keep it from ending.

    The choice of a class, as in greedy decoding, is no more fragile there than anywhere else.
    """
    found: dict[Node, None] = {}
    for loop in (node for node in model.all_nodes if node.op == While.name):
        condition, body = (model.graphs[number] for number in callees(loop))
        producers = UseDef([*condition.nodes, *body.nodes]).producers
        carried = {
            before: after
            for graph in (condition, body)
            for before, after in zip(graph.inputs, body.outputs, strict=False)
        }
        pending, seen = list(condition.outputs), set[Tensor]()
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            if tensor in carried:
                pending.append(carried[tensor])
            elif (node := producers.get(tensor)) and not _hides_rounding(node):
                found |= dict.fromkeys([node, *nodes_under(model, node)])
                pending += node.operands
    return dict.fromkeys(found, "it decides when a loop ends")


def _hides_rounding(node: Node) -> bool:
    declaration = declaration_of(node)
    return declaration.ranks_values or issubclass(declaration, ShapeQuery)
