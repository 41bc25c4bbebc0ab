"""Finds the recurrent cells, which compute in int16, and the tensors that need one scale.

Eight bits cannot hold a state: each step's change is often under one quantization step, and the
rounding errors add up over the sequence. A cell is found from its state, which is a value that a
loop or a variable updates from itself, or the gated sum of an LSTM or a GRU that is unrolled or
takes one step. It reaches back through elementwise operators to the products that feed its gates.

Tensors are grouped by union-find. A group is one value as data movement and junctions pass it on,
or the terms and the result of a sum in a cell, which then needs no rescaling.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef, downstream
from roundel.ops import declaration_of
from roundel.ops.core.traits import Forms, ValueFlow
from roundel.ops.math.elementwise import Add, Broadcasting, Mul, Sub, Unary
from roundel.ops.nn.activations import Logistic, Sigmoid, Tanh
from roundel.ops.nn.matmul import BatchMatMul
from roundel.quantization.floats import floats_in, is_constant
from roundel.quantization.node_traits import computes_values, copies_values, is_weighted
from roundel.quantization.subgraphs.junctions import DisjointSets, Junctions

#: LiteRT has these in int16 and tflite-micro does not, so they take that type only in a cell.
LITERT_INT16 = frozenset({"GATHER", "FILL", "REVERSE_SEQUENCE"})
_SLICING = "UNPACK", "SPLIT", "SLICE", "STRIDED_SLICE"


class Cells:
    """With `wanted` false it finds no cells, and only groups the tensors around junctions."""

    def __init__(self, model: Model, *, wanted: bool = True) -> None:
        self.model, self.junctions = model, Junctions(model)
        self.groups = DisjointSets[Tensor]()
        #: The nodes that compute a cell or move its values.
        self.nodes: set[Node] = set()
        #: The tensors that a cell holds in int16.
        self.tensors: set[Tensor] = set()
        nodes = model.all_nodes
        if not self.junctions.operands and not any(node.op == Tanh.name for node in nodes):
            return
        nodes = [node for node in nodes if floats_in(node.outputs)]
        self._use_def = UseDef(nodes)
        self._merges = [n for n in nodes if declaration_of(n).value_flow is ValueFlow.MERGED]
        for node in filter(copies_values, nodes):
            self.groups.join(_moved(node))
        self._join_at_junctions()
        if not wanted:
            return
        self._grow([*self._carried_states(), *(n.outputs[0] for n in nodes if self._is_update(n))])
        for node in self._merges:
            if self.tensors.issuperset(_moved(node)[len(node.outputs) :]):
                self._absorb(_moved(node))
        for index in model.entry_points:
            self._pair_hidden_states(model.graphs[index])
        moving = (node for node in nodes if not computes_values(node) or node.op == "FILL")
        self.nodes.update(node for node in moving if self.tensors.issuperset(node.outputs))
        for node in filter(self.nodes.__contains__, nodes):
            self._absorb(self._on_one_scale(node))
        self.nodes.update([node for node in nodes if self._slices_steps(node)])

    def feeds_sigmoid(self, tensor: Tensor) -> bool:
        readers = self._use_def.consumers(tensor)
        return any(issubclass(declaration_of(node), Sigmoid) for node in readers)

    def _slices_steps(self, node: Node) -> bool:
        """Whether it cuts out an unrolled cell's inputs, which can then be widened all at once."""
        readers = [reader for tensor in node.outputs for reader in self._use_def.consumers(tensor)]
        return node.op in _SLICING and bool(readers) and self.nodes.issuperset(readers)

    def _join_at_junctions(self) -> None:
        fills: set[Tensor] = set()
        for junction in self.junctions:
            self.groups.join(junction.sinks)
            for source in (t for t in junction.sources if junction.sinks and not is_constant(t)):
                # One tensor of zeros may start several states, which need not share a scale.
                if (origin := self._origin(source)) and origin.op == "FILL":
                    if origin.outputs[0] in fills:
                        continue
                    fills.add(origin.outputs[0])
                self.groups.join([junction.sinks[0], source])
        # A stack of outputs or a delay line takes in its new part at its own scale.
        for node in self._merges:
            output, *operands = _moved(node)
            if self.groups.leader(output) in map(self.groups.leader, operands):
                self.groups.join([output, *operands])

    def _origin(self, tensor: Tensor) -> Node | None:
        """Returns the node that computes the values of which a tensor is a copy."""
        node = self._use_def.producers.get(tensor)
        while node and copies_values(node) and (sources := floats_in(node.operands)):
            node = self._use_def.producers.get(sources[0])
        return node

    def _made_by(self, op: str, tensor: Tensor) -> Node | None:
        node = self._origin(tensor)
        return node if node and node.op == op else None

    def _is_gate(self, tensor: Tensor) -> bool:
        """Whether it is a logistic, or a constant minus one."""
        complement = self._made_by(Sub.name, tensor)
        if complement and is_constant(complement.operands[0]):
            tensor = complement.operands[1]
        return bool(self._made_by(Logistic.name, tensor))

    def _gated(self, node: Node | None) -> Tensor | None:
        """Returns what the node multiplies by a gate, if it does that."""
        if node is None or node.op != Mul.name:
            return None
        a, b = node.operands
        return b if self._is_gate(a) else a if self._is_gate(b) else None

    def _is_update(self, node: Node) -> bool:
        """Whether the node adds a gated state to a tanh, which may have a gate of its own."""
        if node.op != Add.name:
            return False
        gated = [self._gated(self._origin(tensor)) for tensor in node.operands]
        return any(
            gated[1 - side] and self._made_by(Tanh.name, gated[side] or node.operands[side])
            for side in (0, 1)
        )

    def _carried_states(self) -> Iterator[Tensor]:
        """Yields a tensor of each junction whose next value is computed from its present one."""
        for junction in self.junctions:
            group = self.groups.members(junction.sinks[0]) if junction.sinks else []
            computed = [
                t for t in group if (n := self._use_def.producers.get(t)) and _feeds_cell(n)
            ]
            if computed and any(
                not downstream(graph, self._read_in(graph, junction.sinks)).isdisjoint(computed)
                for graph in self.model.graphs
            ):
                yield computed[0]

    def _read_in(self, graph: Graph, sinks: Iterable[Tensor]) -> list[Tensor]:
        """Returns the sinks that hold the old value in a graph, as a loop's result does not."""
        return [
            tensor
            for tensor in sinks
            if (tensor in graph.inputs and tensor not in graph.outputs)
            or ((node := self._use_def.producers.get(tensor)) and node.op == "READ_VARIABLE")
        ]

    def _grow(self, pending: list[Tensor]) -> None:
        """Adds tensors, the nodes that lead to them, and the way from cell to hidden state."""
        while pending:
            if (first := pending.pop()) in self.tensors:
                continue
            self.tensors.update(group := self.groups.members(first))
            for tensor in group:
                if (node := self._use_def.producers.get(tensor)) and _feeds_cell(node):
                    self.nodes.add(node)
                    pending += _computed(node.operands) if _is_elementwise(node) else ()
                for node in self._use_def.consumers(tensor):
                    if node.op == Tanh.name or self._gated(node) is tensor:
                        pending += node.outputs

    def _absorb(self, tensors: list[Tensor]) -> None:
        """Joins tensors into a group of the cell's."""
        for tensor in tensors:
            if tensor not in self.tensors:
                self.tensors.update(self.groups.members(tensor))
        self.groups.join(tensors)

    def _pair_hidden_states(self, graph: Graph) -> None:
        """Joins the hidden state that a single step gives with the input that takes it back.

        Only a product reads that input, as only a product reads the step's own data. So it goes by
        its shape, and the first input is taken to be the data.
        """
        ports: dict[Tensor, set[str]] = defaultdict(set)
        for side, tensors in (("in", graph.inputs), ("out", graph.outputs)):
            for tensor in tensors:
                ports[self.groups.leader(tensor)].add(side)
        fed = {
            self.groups.leader(tensor)
            for node in graph.nodes
            if node in self.nodes
            for tensor in _computed(node.operands)
        }
        free = [t for t in graph.inputs[1:] if ports[self.groups.leader(t)] == {"in"}]
        free = [tensor for tensor in free if self.groups.leader(tensor) in fed]
        for output in reversed(graph.outputs):
            group = self.groups.members(output)
            partners = [tensor for tensor in free if tensor.shape == output.shape]
            if partners and output in self.tensors and set(graph.inputs).isdisjoint(group):
                free.remove(partners[-1])
                self._absorb([output, partners[-1]])

    def _on_one_scale(self, node: Node) -> list[Tensor]:
        """Returns the node's tensors that are to share a scale. A sigmoid's own is prescribed."""
        if node.op in (Add.name, Sub.name):
            # One scalar may serve unrelated sums, but the 1 of 1 - gate is not such a case.
            with_scalars = self._is_gate(node.outputs[0])
            terms = [t for t in node.operands if with_scalars or not is_constant(t) or t.size != 1]
        else:
            terms = _computed(filter(None, [self._gated(node)]))
        origins = {tensor: self._origin(tensor) for tensor in terms}
        terms = [t for t, n in origins.items() if not n or n.op not in (Logistic.name, Tanh.name)]
        return [node.outputs[0], *terms]


def _computed(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.dtype is DType.FLOAT32 and not is_constant(t)]


def _moved(node: Node) -> list[Tensor]:
    return [*floats_in(node.outputs), *_computed(node.operands)]


def _is_elementwise(node: Node) -> bool:
    return issubclass(declaration_of(node), Unary | Broadcasting)


def _feeds_cell(node: Node) -> bool:
    """Whether the node computes new values, and could do so as part of a cell."""
    is_known = _is_elementwise(node) or is_weighted(node) or node.op == BatchMatMul.name
    has_int16 = Forms.INT16 in declaration_of(node).quantized_forms
    return is_known and has_int16 and computes_values(node)
