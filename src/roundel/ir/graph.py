"""Defines the graph IR: immutable nodes in topological order, grouped into graphs and models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from roundel.ir.dims import Symbol
from roundel.ir.guards import Guard
from roundel.ir.tensor import Record, Tensor


class Binding(NamedTuple):
    """A symbol that gets its value when a node runs.

    For control flow, that is the size of one axis of an output. For READ_DIMS, it is one element.
    """

    symbol: Symbol
    output: int
    position: int


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator. An input that is None is an optional one left out."""

    op: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Record | None = None
    #: The position in the file that the node came from. Passes keep it, so errors can cite it.
    origin: int | None = None
    version: int = 1
    custom_code: str | None = None
    intermediates: tuple[Tensor, ...] = ()
    #: Other schema fields, kept for saving, such as `custom_options`.
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The graphs that its options name by number. Linking fills them in.
    subgraphs: tuple[Graph, ...] = field(default=(), repr=False)
    #: For a node whose output shapes Python computes at run time: an empty tensor for each output,
    #: shaped [0, *that shape]. Its dimensions reach compiled code as those of any input do.
    output_shape_hints: tuple[Tensor, ...] = ()
    #: Whether its float arithmetic must give the same bits everywhere. Linking sets this on all
    #: the nodes of a graph or on none; see `ops.core.strictness`.
    strict: bool = False
    #: The symbols that depend on data, and that the node gives values. Only the compiler has any.
    binds: tuple[Binding, ...] = ()

    def __str__(self) -> str:
        position = "" if self.origin is None else f" {self.origin}"
        name = f" {self.outputs[0].name!r}" if self.outputs else ""
        return f"node{position} {self.kind}{name}"

    @property
    def kind(self) -> str:
        """The operator's name, or for a custom operator its custom code."""
        return f"CUSTOM {self.custom_code!r}" if self.op == "CUSTOM" else self.op

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.inputs if tensor is not None)

    @property
    def touches_state(self) -> bool:
        inner = (node for graph in self.subgraphs for node in graph.nodes)
        return any(t.is_variable for t in self.operands) or any(n.touches_state for n in inner)

    def rewired(self, replacements: Mapping[Tensor, Tensor]) -> Node:
        return replace(
            self,
            inputs=tuple(t and replacements.get(t, t) for t in self.inputs),
            outputs=tuple(replacements.get(t, t) for t in self.outputs),
            output_shape_hints=tuple(replacements.get(t, t) for t in self.output_shape_hints),
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    name: str = ""
    #: The file's own list, unused tensors included, so that saving keeps every index.
    listed_tensors: tuple[Tensor, ...] = ()
    debug_metadata_index: int = -1
    #: What must hold of the symbols for the graph to be valid. Only the compiler records them.
    guards: tuple[Guard, ...] = field(default=(), repr=False)

    @property
    def tensors(self) -> list[Tensor]:
        used = (t for n in self.nodes for t in (*n.operands, *n.outputs, *n.intermediates))
        return list(dict.fromkeys([*self.listed_tensors, *self.inputs, *used, *self.outputs]))

    @property
    def strict(self) -> bool:
        return any(node.strict for node in self.nodes)

    def rewired(self, replacements: Mapping[Tensor, Tensor]) -> Graph:
        """Returns the graph with some tensors replaced by others, wherever they appear."""

        def swap(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(replacements.get(tensor, tensor) for tensor in tensors)

        return replace(
            self,
            inputs=swap(self.inputs),
            outputs=swap(self.outputs),
            nodes=tuple(node.rewired(replacements) for node in self.nodes),
            listed_tensors=swap(self.listed_tensors),
        )


class Signature(NamedTuple):
    """A named entry point: a graph, and public names for its inputs and outputs."""

    key: str
    graph: int
    inputs: tuple[tuple[str, Tensor], ...]
    outputs: tuple[tuple[str, Tensor], ...]


@dataclass(frozen=True, eq=False)
class Model:
    graphs: tuple[Graph, ...]
    description: str = ""
    signatures: tuple[Signature, ...] = ()
    #: Entries from the schema's older, nameless list have the name None.
    metadata: tuple[tuple[str | None, bytes], ...] = field(default=(), repr=False)
    #: Files in the zip archive that follows some models, such as their labels.
    attachments: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    @property
    def main(self) -> Graph:
        return self.graphs[0]

    @property
    def entry_points(self) -> list[int]:
        """The numbers of the main graph and of the signatures' graphs."""
        return list(dict.fromkeys([0, *(signature.graph for signature in self.signatures)]))

    @property
    def all_nodes(self) -> list[Node]:
        """The nodes of every graph."""
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def all_tensors(self) -> list[Tensor]:
        """The tensors of every graph."""
        return [tensor for graph in self.graphs for tensor in graph.tensors]

    def rewired(self, replacements: Mapping[Tensor, Tensor]) -> Model:
        """Returns the model with some tensors replaced by others, in its signatures too."""

        def swap(entries: tuple[tuple[str, Tensor], ...]) -> tuple[tuple[str, Tensor], ...]:
            return tuple((name, replacements.get(tensor, tensor)) for name, tensor in entries)

        return replace(
            self,
            graphs=tuple(graph.rewired(replacements) for graph in self.graphs),
            signatures=tuple(
                signature._replace(inputs=swap(signature.inputs), outputs=swap(signature.outputs))
                for signature in self.signatures
            ),
        )
