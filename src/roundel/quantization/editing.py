"""Provides copy-on-write edits of nodes, and rebuilds a model from changed graphs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from roundel.errors import OptionError, nearest_hint
from roundel.ir import Array, Graph, Model, Node, Signature, Tensor
from roundel.ops import OPERATORS
from roundel.passes.surgery.indexed_metadata import renumbered, without_metadata

#: Metadata that no longer holds once types change.
_OUTDATED = {"min_runtime_version", "reduced_precision_support"}


class NameAllocator:
    """Hands out tensor names that are not taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers = count(1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name


def position(node: Node, name: str) -> int:
    """Returns the index of the input that has this name in the operator's declaration."""
    return list(OPERATORS[node.kind].declared_inputs).index(name)


def input_named(node: Node, name: str) -> Tensor | None:
    return next(iter(node.inputs[position(node, name) :]), None)


def with_inputs(node: Node, **named: Tensor | None) -> Node:
    inputs = list(node.inputs)
    for name, tensor in named.items():
        index = position(node, name)
        inputs += [None] * (index + 1 - len(inputs))
        inputs[index] = tensor
    return replace(node, inputs=tuple(inputs))


def option(node: Node, name: str) -> Any:
    return node.options.fields.get(name) if node.options else None


def with_options(node: Node, **changes: object) -> Node:
    """Changes those of the options that the node has."""
    if node.options is None:
        return node
    fields = {name: changes.get(name, value) for name, value in node.options.fields.items()}
    return replace(node, options=node.options._replace(fields=fields))


def tensors_named(model: Model, name: str) -> list[Tensor]:
    tensors = model.all_tensors
    if not (found := [tensor for tensor in tensors if tensor.name == name]):
        hint = nearest_hint(name, (tensor.name for tensor in tensors))
        raise OptionError(f"the model has no tensor {name!r:.200}", remedy=hint)
    return found


def rebuilt(model: Model, graphs: Sequence[Graph], inner: Mapping[Tensor, Tensor]) -> Model:
    """Returns the model with new graphs, whose inputs and outputs keep their order.

    `inner` says what has become of other tensors, which a signature may name too.
    """
    unlisted = tuple(replace(graph, listed_tensors=()) for graph in graphs)
    changed = without_metadata(renumbered(model, replace(model, graphs=unlisted)), _OUTDATED)
    return replace(changed, signatures=_signatures(model, changed.graphs, inner))


def _signatures(
    model: Model, graphs: Sequence[Graph], inner: Mapping[Tensor, Tensor]
) -> tuple[Signature, ...]:
    signatures = []
    for signature in model.signatures:
        old, new = model.graphs[signature.graph], graphs[signature.graph]
        present, sides = set(new.tensors), []
        for entries, before, after in (
            (signature.inputs, old.inputs, new.inputs),
            (signature.outputs, old.outputs, new.outputs),
        ):
            moved = {**inner, **dict(zip(before, after, strict=True))}
            renamed = ((name, moved.get(tensor, tensor)) for name, tensor in entries)
            sides.append(tuple(entry for entry in renamed if entry[1] in present))
        signatures.append(signature._replace(inputs=sides[0], outputs=sides[1]))
    return tuple(signatures)


def with_nodes(model: Model, changed: Mapping[Node, Node]) -> Model:
    graphs = [replace(g, nodes=tuple(changed.get(n, n) for n in g.nodes)) for g in model.graphs]
    return rebuilt(model, graphs, {})


def with_constants(model: Model, values: Mapping[Node, Mapping[str, Array]]) -> Model:
    """Gives nodes float constants of their own, for the inputs that are named."""

    def changed(node: Node) -> Node:
        constants = {
            name: Tensor.constant(old.name, np.asarray(value, np.float32))
            for name, value in values[node].items()
            if (old := input_named(node, name))
        }
        return with_inputs(node, **constants)

    return with_nodes(model, {node: changed(node) for node in values})
