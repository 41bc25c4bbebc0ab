"""Finds a model's layers and their weights, chooses among them, and puts new weights in."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from roundel.errors import OptionError, RoundelError, UnsupportedError, nearest_hint
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops import Operator, declaration_of
from roundel.ops.control.control_flow import If, While
from roundel.ops.math.elementwise import Add, AddV2, Mul
from roundel.ops.tensor.reshape_pad import Reshaping, Transpose
from roundel.training.layers import Layer, Parameter, Site
from roundel.training.sharing import shared_parameters
from roundel.training.unrolling import settled

#: A greater constant is a mask, and not a bias.
_LARGEST_BIAS = 1e3


class _Constant(NamedTuple):
    tensor: Tensor
    #: Where it is passed to a subgraph, if it is.
    site: Site | None = None


class Weights:
    """The float constants of a model that a gradient could change, from the `root` graph on."""

    def __init__(self, model: Model, root: int = 0) -> None:
        self._model = model
        self.layers: list[Layer] = []
        self._parameters: dict[Hashable, Parameter] = {}
        self._names: set[str] = set()
        self._visited: set[int] = set()
        #: The layer whose result a tensor is, however rearranged.
        self._results: dict[Tensor, Layer] = {}
        self._visit(root, {}, None)
        if root == 0 and len(model.graphs) > 1:
            self._tie_copies()

    def _tie_copies(self) -> None:
        """Makes one parameter of the weights that several graphs share."""
        graphs, seen = self._layers_by_graph(), set(self._visited)
        entries = (signature.graph for signature in self._model.signatures)
        for root in (*entries, *range(len(self._model.graphs))):
            if root not in seen:
                other = Weights(self._model, root)
                for index, layers in other._layers_by_graph().items():
                    graphs.setdefault(index, layers)
                seen |= other._visited
        originals = shared_parameters(list(graphs.values()))
        for copy, original in originals.items():
            original.copies.append(copy)
        self._parameters = {key: originals.get(p, p) for key, p in self._parameters.items()}
        for layer in self.layers:
            layer.parameters = [originals.get(p, p) for p in layer.parameters]

    def _layers_by_graph(self) -> dict[int, list[list[Parameter]]]:
        """By the graph that holds the constants. One that is in no layer counts as a layer."""
        loose = ([p] for p in self._parameters.values() if not p.is_usual)
        graphs: dict[int, list[list[Parameter]]] = {}
        for parameters in (*(layer.parameters for layer in self.layers), *loose):
            graphs.setdefault(parameters[0].sites[0].graph, []).append(parameters)
        return graphs

    def _visit(self, index: int, known: dict[Tensor, _Constant], caller: int | None) -> None:
        if index in self._visited:
            return
        self._visited.add(index)
        for position, node in enumerate(self._model.graphs[index].nodes):
            known.update((t, _Constant(t.decoded)) for t in node.operands if t.decoded.is_constant)
            declaration = declaration_of(node)
            constants = {
                slot: known[t]._replace(site=known[t].site or Site(index, position, slot))
                for slot, t in enumerate(node.inputs)
                if t in known
            }
            place = position if caller is None else caller
            if declaration.subgraph_options:
                self._enter(declaration(node), constants, place)
            elif len(constants) == len(node.operands):
                with suppress(RoundelError):
                    alone = settled(node.rewired({t: known[t].tensor for t in node.operands}))
                    results = zip(node.outputs, alone.outputs, strict=True)
                    known.update((old, _Constant(new)) for old, new in results if new.is_constant)
            elif issubclass(declaration, Reshaping | Transpose):
                if layer := self._results.get(node.operands[0]):
                    self._results[node.outputs[0]] = layer
            elif declaration.defines("vjp") or declaration.defines("decompose"):
                self._take(node, declaration, constants, place)

    def _enter(self, op: Operator, constants: Mapping[int, _Constant], position: int) -> None:
        for option in reversed(op.subgraph_options):
            index = getattr(op, option)
            graph = self._model.graphs[index]
            passed = {
                tensor: constants[slot]
                for slot, tensor in enumerate(graph.inputs, isinstance(op, If))
                if slot in constants
                and (not isinstance(op, While) or graph.outputs[slot : slot + 1] == (tensor,))
            }
            self._visit(index, passed, position)

    def _take(
        self,
        node: Node,
        declaration: type[Operator],
        constants: Mapping[int, _Constant],
        position: int,
    ) -> None:
        learned = list(map(list(declaration.declared_inputs).index, declaration.learned_inputs))
        is_affine, usual = issubclass(declaration, Add | AddV2 | Mul), []
        for slot, (tensor, site) in constants.items():
            if tensor.dtype is not DType.FLOAT32 or tensor.value is None or not tensor.size:
                continue
            assert site is not None
            # Exporters merge equal constants, such as the biases of layers that are still all zero.
            others = (c.tensor for c in constants.values() if c.tensor is not tensor)
            is_uniform = (tensor.value == tensor.value.flat[0]).all()
            key = (tensor, next(others, node), slot) if is_uniform else tensor
            parameter = self._parameter(key, tensor, site)
            if slot in learned or (is_affine and self._is_scale_or_shift(node, tensor.value)):
                parameter.is_usual = True
                usual.append(parameter)
        if usual:
            before = (self._results[t] for t in node.operands if is_affine and t in self._results)
            if (layer := next(before, None)) is None:
                self.layers.append(layer := Layer(node.outputs[0].name, []))
            layer.positions.append(position)
            layer.parameters += usual
            self._results[node.outputs[0]] = layer

    def _is_scale_or_shift(self, node: Node, value: Array) -> bool:
        """A vector. One of a single number counts only as the bias of a layer with one result."""
        if value.size == 1:
            follows_layer = not self._results.keys().isdisjoint(node.operands)
            return follows_layer and node.op == Add.name and node.outputs[0].shape[-1:] == (1,)
        return value.size in value.shape and bool(np.abs(value).max() < _LARGEST_BIAS)

    def _parameter(self, key: Hashable, tensor: Tensor, site: Site) -> Parameter:
        if key not in self._parameters:
            name = tensor.name
            if name in self._names or not name:
                name = f"{name}#{len(self._parameters)}"
            self._names.add(name)
            self._parameters[key] = Parameter(name, tensor)
        self._parameters[key].sites.append(site)
        return self._parameters[key]

    def chosen(self, wanted: int | Sequence[str] | frozenset[int] | None) -> list[Parameter]:
        """Of all the layers, of the last so many, by names and patterns, or by positions."""
        layers = self.layers
        if isinstance(wanted, Sequence):
            return list(dict.fromkeys(p for name in wanted for p in self._named(name)))
        if isinstance(wanted, frozenset):
            layers = [layer for layer in layers if not wanted.isdisjoint(layer.positions)]
        elif wanted and wanted > len(layers) > 0:
            raise OptionError(
                f"the last {wanted} layers are to be trained, but only {len(layers)} can be"
            )
        elif wanted:
            layers = layers[-wanted:]
        if not layers:
            raise UnsupportedError(
                "none of the chosen operators has float weights"
                if self.layers
                else "the model has no float weights to train",
                remedy="train before quantizing, or quantize with the last layers left in float32",
            )
        return _parameters_of(layers)

    def _named(self, pattern: str) -> list[Parameter]:
        every = self._parameters.values()
        exact = _parameters_of(layer for layer in self.layers if layer.name == pattern)
        found = exact or [p for p in every if p.name == pattern]
        found = found or [
            *_parameters_of(layer for layer in self.layers if fnmatchcase(layer.name, pattern)),
            *(p for p in every if p.is_usual and fnmatchcase(p.name, pattern)),
        ]
        if not found:
            names = [*(layer.name for layer in self.layers), *self._names]
            raise OptionError(
                f"no layer or float weights are named {pattern!r:.80}",
                remedy=nearest_hint(pattern, names) or "`roundel train MODEL --list` shows them",
            )
        return found


def _parameters_of(layers: Iterable[Layer]) -> list[Parameter]:
    return list(dict.fromkeys(p for layer in layers for p in layer.parameters))


def with_parameters(model: Model, tensors: Mapping[Parameter, Tensor]) -> Model:
    """With those tensors in the parameters' places, and without what made the old ones."""
    new = {site: tensor for parameter, tensor in tensors.items() for site in parameter.sites}
    graphs = list(model.graphs)
    for index in {site.graph for site in new}:
        graph, successors = graphs[index], {}
        nodes = []
        for position, node in enumerate(graph.nodes):
            inputs = [new.get(Site(index, position, n), t) for n, t in enumerate(node.inputs)]
            successors.update(
                {a: b for a, b in zip(node.inputs, inputs, strict=True) if a and b and a is not b}
            )
            nodes.append(replace(node, inputs=tuple(inputs)))
        graphs[index] = _without_orphans(replace(graph, nodes=tuple(nodes)), successors)
    return replace(model, graphs=tuple(graphs))


def _without_orphans(graph: Graph, successors: Mapping[Tensor, Tensor]) -> Graph:
    """A tensor that nothing reads any more leaves its number to its successor."""
    needed, orphans, kept = {*graph.inputs, *graph.outputs}, set(successors), []
    for node in reversed(graph.nodes):
        if not orphans.isdisjoint(node.outputs) and needed.isdisjoint(node.outputs):
            orphans.update((*node.operands, *node.outputs))
        else:
            needed.update(node.operands)
            kept.append(node)
    gone = orphans - needed - {tensor for node in kept for tensor in node.outputs}
    listed = (successors.get(t) if t in gone else t for t in graph.listed_tensors)
    return replace(graph, nodes=tuple(reversed(kept)), listed_tensors=tuple(filter(None, listed)))
