"""Holds a graph while rules inspect and change it, at a cost that depends only on the change."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import count, pairwise
from typing import Any, NoReturn, TypeVar

import numpy as np

from roundel.errors import RoundelError
from roundel.ir import Array, DType, Graph, Node, Shape, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import is_static, surely_differ
from roundel.ir.guards import active_env
from roundel.ops import OPERATORS, Operator, bind, make_node
from roundel.ops.composite.base import Composite
from roundel.ops.composite.stablehlo_case import StablehloCase
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.registry import declaration_of, updated_inputs
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.core.user_defined import UserOperator
from roundel.ops.nn.resize import Resize
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.tensor.creation import Fill
from roundel.ops.tensor.reshape import Reshape
from roundel.ops.tensor.tile_reverse import BroadcastTo
from roundel.passes.engine.rewrite_builder import DeclinedError, RewriteBuilder
from roundel.reference.strict import has_fixed_order

_Kind = TypeVar("_Kind", bound=Operator)
Operand = Tensor | Array | None
#: The output's shape fully describes these operators, so their shape inputs need not be known.
_DEFINED_BY_SHAPE = Reshape, BroadcastTo, Fill, Resize, TransposeConv


def decline(reason: str) -> NoReturn:
    raise DeclinedError(reason)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        decline(otherwise)


def same_quantization(a: Tensor, b: Tensor) -> bool:
    if a.dtype is DType.FLOAT32:
        return True
    if a.quantization is None or b.quantization is None:
        return a.is_quantized == b.is_quantized
    mine, theirs = ((q.scales, q.zero_points) for q in (a.quantization, b.quantization))
    return all(map(np.array_equal, mine, theirs))


def has_known_meaning(op: Operator) -> bool:
    """Whether rules can understand an operator, though its shape inputs may be symbolic."""
    unknown = op.unknown_shape_inputs
    is_symbolic = all(tensor.symbolic_value is not None for tensor in unknown)
    return not unknown or (is_symbolic and isinstance(op, _DEFINED_BY_SHAPE))


def can_reshape_to(shape: Shape) -> bool:
    """Whether a RESHAPE can ask for the shape. Only the compiler's graphs have symbolic values."""
    return fits_reshape_constant(shape) or (active_env() is not None and 0 not in shape)


def fits_reshape_constant(shape: Shape) -> bool:
    """Whether a RESHAPE's constant, which has at most one -1, can express the shape."""
    return is_static(shape) or (sum(not isinstance(d, int) for d in shape) == 1 and 0 not in shape)


class Editor:
    """A mutable graph that keeps its use-def chains, names and outputs right, and drops dead nodes.

    Nodes that a rule adds are pending until `commit`, so a rule may decline at any point. The
    graph's shapes must be inferred, except that `undecided` tensors have only the shapes that
    their file declares.
    """

    def __init__(self, graph: Graph, undecided: Iterable[Tensor] = ()) -> None:
        self._graph = graph
        self.inputs = frozenset(graph.inputs)
        self._outputs = {tensor: tensor for tensor in graph.outputs}
        #: Holds the pending nodes. `builder.value` wraps a tensor for operator overloading.
        self.builder = builder = RewriteBuilder(graph, undecided)
        self.add, self.add_node, self.fresh_name = builder.add, builder.add_node, builder.fresh_name
        self._undecided = builder.undecided
        #: Tensors that linking will make variables, though the file does not mark them so.
        self._promoted = {
            tensor
            for node in graph.nodes
            if declaration_of(node).promotes_state
            for tensor in updated_inputs(node)
        }
        self._places: dict[Node, tuple[int, int]] = {}
        self._use_def = UseDef(outputs=graph.outputs)
        self._bound: dict[Node, Operator | None] = {}
        #: Whether `producer` shows each node. The check is linear in the node's tensors.
        self._is_visible: dict[Node, bool] = {}
        self._serial = count()
        #: The node whose name, place and origin new nodes take.
        self._root: Node | None = None
        self._may_change_rounding = False
        #: The nodes that are new, or next to a change, since the driver last took them.
        self.touched: list[Node] = []
        #: The rewrite's new tensors that are an old one times a factor, as it has noted them.
        self.rescaled: list[tuple[Tensor, Tensor, float]] = []
        for position, node in enumerate(graph.nodes):
            self._insert(node, position)

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def nodes(self) -> list[Node]:
        return sorted(self._places, key=self._places.__getitem__)

    def place(self, node: Node) -> tuple[int, int]:
        """Returns a sort key that follows the order of the nodes in the file."""
        return self._places[node]

    def operator(self, node: Node) -> Operator | None:
        """Returns the node's checked declaration, if the node is pure and Roundel can run it.

        A strict node is hidden from the rewrites that could change its results.
        """
        found = self._bind(node)
        return None if found and node.strict and self._must_keep(found) else found

    def _bind(self, node: Node) -> Operator | None:
        if node not in self._bound:
            try:
                known = self.is_decided(node)
                self._bound[node] = bind(node, shapes_known=known) if self._is_pure(node) else None
            except (RoundelError, ShapeUndecidedError):
                self._bound[node] = None
        return self._bound[node]

    def _must_keep(self, op: Operator) -> bool:
        """Whether a rewrite could change the bits of a strict node's results."""
        computes_floats = not op.exact_in_floats and any(
            t.dtype is DType.FLOAT32 for t in op.outputs
        )
        return has_fixed_order(op) or (self._may_change_rounding and computes_floats)

    def _is_pure(self, node: Node) -> bool:
        """Whether the node only computes its outputs. No rule sees, moves or removes any other.

        This is stricter than `not has_side_effects`, since the graph may be unlinked or hold
        operators that Roundel does not know.
        """
        kind = OPERATORS.get(node.kind, UserOperator)
        if (
            kind.state_inputs
            or kind.subgraph_options
            or issubclass(kind, UserOperator | Composite | StablehloCase)
        ):
            return False
        return not (node.output_shape_hints or node.binds) and not any(
            t.is_variable or t.dtype is DType.RESOURCE or t in self._promoted
            for t in (*node.operands, *node.outputs)
        )

    def is_decided(self, node: Node) -> bool:
        return self._undecided.isdisjoint((*node.operands, *node.outputs))

    def producer(self, tensor: Tensor) -> Operator | None:
        """Returns the pure operator with known shapes that computes the tensor, or None."""
        node = self._use_def.producers.get(tensor) or self.builder.producers.get(tensor)
        if node is None:
            return None
        if node not in self._is_visible:
            found = self._bind(node) if self.is_decided(node) else None
            self._is_visible[node] = found is not None and (
                isinstance(found, _DEFINED_BY_SHAPE) or not found.unknown_shape_inputs
            )
        return self.operator(node) if self._is_visible[node] else None

    def producer_of_any_shape(self, tensor: Tensor) -> Operator | None:
        """Does what `producer` does, for a rule that does not rely on that operator's shapes."""
        node = self._use_def.producers.get(tensor)
        return self.operator(node) if node else None

    def consumers(self, tensor: Tensor) -> Collection[Node]:
        return self._use_def.consumers(tensor)

    def is_output(self, tensor: Tensor) -> bool:
        return self._use_def.is_output(tensor)

    def has_one_use(self, tensor: Tensor) -> bool:
        """Whether just one node needs the tensor."""
        return self._use_def.has_one_use(tensor)

    def match_producer(self, tensor: Tensor, kind: type[_Kind], *, shared: bool = False) -> _Kind:
        """Returns the producer. Declines another kind, or other uses unless `shared` is set."""
        found = self.producer(tensor)
        if not isinstance(found, kind):
            decline(f"{tensor.name!r} does not come from {getattr(kind, 'name', kind.__name__)}")
        require(shared or self.has_one_use(tensor), f"something else needs {tensor.name!r}")
        return found

    def constant(self, tensor: Tensor, dtype: DType | None = DType.FLOAT32) -> Array:
        """Returns a plain constant's value. Declines one that is packed, or of another type."""
        if tensor.is_decoded or tensor.value is None:
            decline(f"{tensor.name!r} is not a plain constant")
        require(dtype in (None, tensor.dtype), f"{tensor.name!r} is not {dtype}")
        return tensor.value

    @contextmanager
    def rewriting(self, *, may_change_rounding: bool) -> Iterator[None]:
        """Declares what the current rule may change, and so which strict nodes it may see."""
        self._may_change_rounding = may_change_rounding
        try:
            yield
        finally:
            self._may_change_rounding = False

    def begin(self, root: Node) -> None:
        """Starts a rewrite at a node, and forgets what was added for the last one."""
        for node in self.builder.nodes:
            self._forget(node)
        self._root = root
        self.rescaled.clear()
        self.builder.begin(root)

    def rebuilt(self, op: Operator, *inputs: Operand, **options: Any) -> tuple[Tensor, ...]:
        """Adds a copy of a node with other inputs and changed options, and returns its outputs."""
        node, record = op.node, op.node.options
        if options:
            record = record or make_node(op.name, []).options
            assert record is not None
            record = record.updated(options)
        outputs = tuple(replace(t, name=self.fresh_name(node.op.lower())) for t in node.outputs)
        operands = tuple(map(self._as_tensor, inputs))
        # A transposed convolution that keeps its computed `output_shape` keeps its shape.
        is_same = isinstance(op, TransposeConv) and operands[0] is op.output_shape
        shapes = [op.output.shape] if is_same and self.is_decided(node) else None
        copy = replace(node, inputs=operands, outputs=outputs, options=record)
        return self.builder.add_node(copy, shapes)

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        """Adds a RESHAPE if one is needed. Declines a shape that `can_reshape_to` rules out."""
        return x if shape == x.shape else self.add_reshape(x, shape)

    def add_reshape(self, x: Tensor, shape: Shape) -> Tensor:
        require(can_reshape_to(shape), "a shape is dynamic")
        if fits_reshape_constant(shape):
            wanted = with_minus_ones(shape)
            return self.add("RESHAPE", x, np.array(wanted, np.int32), new_shape=wanted)
        dims = Tensor(self.fresh_name("shape"), DType.INT32, (len(shape),), symbolic_value=shape)
        result = self.add("RESHAPE", x, dims)
        require(result not in self._undecided, "a dimension may be negative")
        return result

    def with_shape(self, new: Tensor, shape: Shape) -> Tensor:
        """Renames the symbolic dimensions of an output of the last node added."""
        if new.shape == shape:
            return new
        shaped = replace(new, shape=shape)
        self._check(new, shaped)
        node = self.builder.nodes[-1] = self.builder.nodes[-1].rewired({new: shaped})
        self.builder.producers.update(dict.fromkeys(node.outputs, node))
        return shaped

    def _as_tensor(self, given: Operand) -> Tensor | None:
        if isinstance(given, np.ndarray | np.generic):
            return Tensor.constant(self.fresh_name("constant"), np.asarray(given))
        return given

    def commit(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Replaces all uses of each key by its value. A new tensor takes the key's name."""
        assert self._root is not None
        for old, new in replacements.items():
            self._check(old, new)
        position = self._places[self._root][0]
        # A new node writes directly to the first tensor that its output replaces.
        takeovers: dict[Tensor, Tensor] = {}
        for old, new in replacements.items():
            if new in self.builder.producers:
                takeovers.setdefault(new, old)
        # A graph output keeps its name, so its replacement must be new, constant or renamable.
        for old, new in replacements.items():
            can_move = takeovers.get(new) is old or new.data is not None or not self.is_output(old)
            renames = (
                new in self._use_def.producers
                and not self.is_output(new)
                and len(replacements) == 1
            )
            require(
                can_move or (renames and self._is_pure(self._use_def.producers[new])),
                "an output needs it",
            )
        orphans = [self._use_def.producers[old] for old in replacements]
        # A new node may read what it replaces, which then lives on under another name.
        retired = {old: replace(old, name=f"{old.name}/before") for old in takeovers.values()}
        for old, renamed in retired.items():
            self._rewire(self._use_def.producers[old], {old: renamed}, inputs=False)
            if old in self._undecided:
                self._undecided.add(renamed)
        for node in self.builder.nodes:
            self._insert(node.rewired(takeovers | retired), position)
        for old, new in replacements.items():
            if takeovers.get(new) is not old:
                self._redirect(old, takeovers.get(new, new))
        self._remove_dead([*orphans, *self.touched])

    def _check(self, old: Tensor, new: Tensor) -> None:
        require(old is not new, "nothing would change")
        require(new.dtype is old.dtype and same_quantization(old, new), "the type would change")
        if self._undecided.isdisjoint((old, new)):
            fits = new.rank == old.rank and not any(map(surely_differ, new.shape, old.shape))
            require(fits, "the shape would change")

    def _redirect(self, old: Tensor, new: Tensor) -> None:
        if self.is_output(old) and new.data is None:
            self._rewire(self._use_def.producers[old], {old: replace(old)}, inputs=False)
            self._rewire(self._use_def.producers[new], {new: old}, inputs=False)
            old, new = new, old
        elif self.is_output(old):
            new = replace(new, name=old.name)
            self._outputs[new] = self._outputs.pop(old)
            self._use_def.outputs.remove(old)
            self._use_def.outputs.add(new)
        for consumer in list(self.consumers(old)):
            self._rewire(consumer, {old: new}, inputs=True)

    def _rewire(self, node: Node, swap: Mapping[Tensor, Tensor], *, inputs: bool) -> None:
        """Changes the node's inputs, or else its outputs."""
        if inputs:
            rewired = replace(
                node,
                inputs=tuple(t and swap.get(t, t) for t in node.inputs),
                output_shape_hints=tuple(swap.get(t, t) for t in node.output_shape_hints),
            )
        else:
            rewired = replace(node, outputs=tuple(swap.get(t, t) for t in node.outputs))
        place = self._places[node]
        self._remove(node)
        self._insert(rewired, *place)

    def _insert(self, node: Node, position: int, serial: int | None = None) -> None:
        self._places[node] = position, next(self._serial) if serial is None else serial
        self._use_def.add(node)
        self.touched.append(node)

    def _remove(self, node: Node) -> None:
        del self._places[node]
        self._forget(node)
        self._use_def.remove(node)

    def _forget(self, node: Node) -> None:
        self._bound.pop(node, None)
        self._is_visible.pop(node, None)

    def _remove_dead(self, candidates: Iterable[Node]) -> int:
        dead = self._use_def.remove_dead(candidates, lambda n: n in self and self._is_pure(n))
        for node in dead:
            del self._places[node]
            self._forget(node)
        return len(dead)

    def remove_dead_nodes(self) -> int:
        return self._remove_dead(list(self._places))

    def graph(self) -> Graph:
        """Returns the graph, topologically sorted and as near to the file's order as possible.

        Nodes that are not pure keep their order among themselves.
        """
        nodes = self.nodes()
        predecessors: dict[Node, set[Node]] = {
            node: {
                self._use_def.producers[t]
                for t in node.operands
                if t in self._use_def.producers and not t.is_variable
            }
            for node in nodes
        }
        for before, after in pairwise(node for node in nodes if not self._is_pure(node)):
            predecessors[after].add(before)
        successors: dict[Node, list[int]] = defaultdict(list)
        for number, node in enumerate(nodes):
            for earlier in predecessors[node]:
                successors[earlier].append(number)
        ready, ordered = [n for n, node in enumerate(nodes) if not predecessors[node]], []
        heapify(ready)
        while ready:
            ordered.append(done := nodes[heappop(ready)])
            for number in successors[done]:
                predecessors[nodes[number]].remove(done)
                if not predecessors[nodes[number]]:
                    heappush(ready, number)
        assert len(ordered) == len(nodes), "a rule made a cycle"
        current = {original: tensor for tensor, original in self._outputs.items()}
        outputs: Sequence[Tensor] = [current[tensor] for tensor in self._graph.outputs]
        return replace(self._graph, nodes=tuple(ordered), outputs=tuple(outputs), listed_tensors=())
