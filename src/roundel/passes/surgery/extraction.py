"""Extracts some nodes of a main graph as a model of their own, for editing and partitioning."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from roundel.formats.flatbuffer.calls import called_graphs, reachable_graphs, with_only_graphs
from roundel.formats.flatbuffer.tensors import (
    named_indices,
    reindexed,
    shape_signature,
    symbol_prefixes,
    validated_tensor,
)
from roundel.ir import DType, Graph, Model, Node, Shape, Signature, Tensor
from roundel.ops.core.registry import updated_inputs
from roundel.passes.surgery.indexed_metadata import BY_POSITION, without_metadata

#: One side of a signature.
Ports = tuple[tuple[str, Tensor], ...]


def with_shapes(model: Model, shapes: Mapping[Tensor, Shape]) -> Model:
    """Changes the declared shapes of tensors. Dynamic dimensions are named as a file's would be."""
    replacements: dict[Tensor, Tensor] = {}
    for graph in model.graphs:
        indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
        prefixes = symbol_prefixes(len(indices), [indices[tensor] for tensor in graph.inputs])
        for tensor, prefix in zip(indices, prefixes, strict=True):
            if tensor in shapes:
                shaped = replace(tensor, shape=shapes[tensor])
                signature = shape_signature(shaped) or ()
                replacements[tensor] = validated_tensor(shaped, signature, prefix, written=True)
    return model.rewired(replacements)


def rewired_ports(ports: Ports, replacements: Mapping[Tensor, Tensor]) -> Ports:
    return tuple((name, replacements.get(tensor, tensor)) for name, tensor in ports)


def unique_names(names: Iterable[str]) -> list[str]:
    """Numbers each repeat of a name, and leaves its first occurrence as it is."""
    names = list(names)
    taken, uses, unique = set(names), Counter[str](), []
    for name in names:
        numbered = name
        while uses[name] and numbered in taken:
            numbered = f"{name}_{uses[name]}"
            if numbered in taken:
                uses[name] += 1
        uses[name] += 1
        taken.add(numbered)
        unique.append(numbered)
    return unique


def _state_of(node: Node) -> set[Tensor]:
    variables = (tensor for tensor in (*node.operands, *node.outputs) if tensor.is_variable)
    return {*updated_inputs(node), *variables}


class Extractor:
    """Extracts submodels, each in time linear in its own size, so a model can be cut into many."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._tensors = model.main.tensors
        self._indices = {tensor: index for index, tensor in enumerate(self._tensors)}
        self._inputs = set(model.main.inputs)

    @cached_property
    def sharing_state(self) -> set[Node]:
        """The nodes that may affect each other through a variable or a table."""
        model = self.model
        keeps_state = [
            any(t.is_variable or t.dtype is DType.RESOURCE for t in graph.tensors)
            for graph in model.graphs
        ]
        states = {node: _state_of(node) for node in model.main.nodes}
        users = Counter(tensor for state in states.values() for tensor in state)
        return {
            node
            for node, state in states.items()
            if any(users[tensor] > 1 for tensor in state)
            or any(tensor.dtype is DType.RESOURCE for tensor in (*node.operands, *node.outputs))
            or any(keeps_state[number] for number in called_graphs(model, [node]))
        }

    def needed_for(self, outputs: Iterable[Tensor], *, state: bool = False) -> list[Node]:
        """Returns the nodes that the outputs depend on, in this run or through earlier state.

        With `state`, whatever shares state is needed in any case.
        """
        needed, kept = set(outputs), set[Node]()
        for node in reversed(self.model.main.nodes):
            updates = not (needed.isdisjoint(node.outputs) and needed.isdisjoint(_state_of(node)))
            if updates or (state and node in self.sharing_state):
                needed.update(node.operands)
                kept.add(node)
        if not state and not kept.isdisjoint(self.sharing_state):
            return self.needed_for(outputs, state=True)
        return [node for node in self.model.main.nodes if node in kept]

    def is_passed(self, tensor: Tensor) -> bool:
        """Whether a node gets the tensor from another or from the caller, not from the file."""
        return tensor in self._inputs or (tensor.data is None and not tensor.is_variable)

    def inputs_of(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Returns what the nodes need from outside, in the order in which they read it."""
        written = {tensor for node in nodes for tensor in node.outputs}
        read = dict.fromkeys(tensor for node in nodes for tensor in node.operands)
        return [tensor for tensor in read if tensor not in written and self.is_passed(tensor)]

    def extract(
        self,
        nodes: Sequence[Node],
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        signatures: Collection[Signature] = (),
        names: Mapping[Tensor, str] | None = None,
    ) -> Model:
        """Keeps the graphs that the nodes and the given signatures run, and no others.

        `names` has new names for some tensors.
        """
        model = self.model
        main, moved = self._main(tuple(inputs), tuple(outputs), tuple(nodes), names or {})
        updated = tuple(s if s.graph else _updated_signature(s, main) for s in signatures)
        whole = replace(model, graphs=(main, *model.graphs[1:]), signatures=updated)
        extracted = with_only_graphs(whole, reachable_graphs(whole, whole.entry_points))
        # TFLite's own metadata describes the inputs and outputs in order.
        extracted = without_metadata(extracted.rewired(moved), BY_POSITION | {"TFLITE_METADATA"})
        return with_shapes(extracted, {tensor: tensor.shape for tensor in extracted.main.inputs})

    def _main(
        self,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        nodes: tuple[Node, ...],
        names: Mapping[Tensor, str],
    ) -> tuple[Graph, dict[Tensor, Tensor]]:
        """Returns the new graph, and replacements for renamed or reindexed tensors."""
        main = replace(
            self.model.main, inputs=inputs, outputs=outputs, nodes=nodes, listed_tensors=()
        )
        used = main.tensors
        named = {index for tensor in used for index in named_indices(tensor).values()}
        kept = {self._indices[t] for t in used} | {i for i in named if 0 <= i < len(self._tensors)}
        new_indices = {old: new for new, old in enumerate(sorted(kept))}
        moved = {
            tensor: replace(reindexed(tensor, new_indices), name=names.get(tensor, tensor.name))
            for tensor in used
            if tensor in names or named_indices(tensor)
        }
        return replace(main, listed_tensors=tuple(self._tensors[i] for i in new_indices)), moved


def _updated_signature(signature: Signature, graph: Graph) -> Signature:
    """Fits a signature to a graph. Old ports keep their names, and new ones take their tensors'."""

    def ports(old: Ports, tensors: Sequence[Tensor]) -> Ports:
        present = set(tensors)
        kept = [(name, tensor) for name, tensor in old if tensor in present]
        named = {tensor for _, tensor in kept}
        entries = [*kept, *((tensor.name, tensor) for tensor in tensors if tensor not in named)]
        names = unique_names(name for name, _ in entries)
        return tuple(zip(names, (tensor for _, tensor in entries), strict=True))

    return signature._replace(
        inputs=ports(signature.inputs, graph.inputs),
        outputs=ports(signature.outputs, graph.outputs),
    )
