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
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.training.unrolling import fold_node
from roundel.training.weights.layers import Parameter, ParameterUse, TrainableLayer
from roundel.training.weights.sharing import shared_parameters

#: A greater constant is a mask, and not a bias.
_LARGEST_BIAS = 1e3


class _Constant(NamedTuple):
    tensor: Tensor
    #: Where it is passed to a subgraph, if it is.
    use: ParameterUse | None = None


class ModelWeights:
    """Finds the float constants that could be trained, in graph `root` and those that it calls."""

    def __init__(self, model: Model, root: int = 0) -> None:
        self._model = model
        self.layers: list[TrainableLayer] = []
        self._parameters: dict[Hashable, Parameter] = {}
        self._names: set[str] = set()
        self._visited: set[int] = set()
        #: The layer that produced each tensor, looking through reshapes and transposes.
        self._results: dict[Tensor, TrainableLayer] = {}
        self._visit(root, {}, None)
        if root == 0 and len(model.graphs) > 1:
            self._tie_copies()

    def _tie_copies(self) -> None:
        """Ties the weights that several graphs share into one parameter."""
        graphs, seen = self._layers_by_graph(), set(self._visited)
        entries = (signature.graph for signature in self._model.signatures)
        for root in (*entries, *range(len(self._model.graphs))):
            if root not in seen:
                other = ModelWeights(self._model, root)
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
        """Groups the layers by the graph that holds their constants. A lone constant is a layer."""
        loose = ([p] for p in self._parameters.values() if not p.trained_by_default)
        graphs: dict[int, list[list[Parameter]]] = {}
        for parameters in (*(layer.parameters for layer in self.layers), *loose):
            graphs.setdefault(parameters[0].uses[0].graph, []).append(parameters)
        return graphs

    def _visit(self, index: int, known: dict[Tensor, _Constant], caller: int | None) -> None:
        if index in self._visited:
            return
        self._visited.add(index)
        for position, node in enumerate(self._model.graphs[index].nodes):
            known.update((t, _Constant(t.decoded)) for t in node.operands if t.decoded.is_constant)
            declaration = declaration_of(node)
            constants = {
                slot: known[t]._replace(use=known[t].use or ParameterUse(index, position, slot))
                for slot, t in enumerate(node.inputs)
                if t in known
            }
            place = position if caller is None else caller
            if declaration.subgraph_options:
                self._visit_subgraphs(declaration(node), constants, place)
            elif len(constants) == len(node.operands):
                with suppress(RoundelError):
                    alone = fold_node(node.rewired({t: known[t].tensor for t in node.operands}))
                    results = zip(node.outputs, alone.outputs, strict=True)
                    known.update((old, _Constant(new)) for old, new in results if new.is_constant)
            elif issubclass(declaration, Reshaping | Transpose):
                if layer := self._results.get(node.operands[0]):
                    self._results[node.outputs[0]] = layer
            elif declaration.defines("vjp") or declaration.defines("decompose"):
                self._collect_parameters(node, declaration, constants, place)

    def _visit_subgraphs(
        self, op: Operator, constants: Mapping[int, _Constant], position: int
    ) -> None:
        for option in reversed(op.subgraph_options):
            index = getattr(op, option)
            graph = self._model.graphs[index]
            passed = {
                tensor: constants[slot]
                for slot, tensor in enumerate(graph.inputs, 1 if isinstance(op, If) else 0)
                if slot in constants
                and (not isinstance(op, While) or graph.outputs[slot : slot + 1] == (tensor,))
            }
            self._visit(index, passed, position)

    def _collect_parameters(
        self,
        node: Node,
        declaration: type[Operator],
        constants: Mapping[int, _Constant],
        position: int,
    ) -> None:
        learned = list(map(list(declaration.declared_inputs).index, declaration.learned_inputs))
        is_affine, usual = issubclass(declaration, Add | AddV2 | Mul), []
        for slot, (tensor, use) in constants.items():
            if tensor.dtype is not DType.FLOAT32 or tensor.value is None or not tensor.size:
                continue
            assert use is not None
            # Exporters merge equal constants, such as the biases of layers that are still all zero.
            others = (c.tensor for c in constants.values() if c.tensor is not tensor)
            is_uniform = (tensor.value == tensor.value.flat[0]).all()
            key = (tensor, next(others, node), slot) if is_uniform else tensor
            parameter = self._parameter(key, tensor, use)
            if slot in learned or (is_affine and self._is_scale_or_shift(node, tensor.value)):
                parameter.trained_by_default = True
                usual.append(parameter)
        if usual:
            before = (self._results[t] for t in node.operands if is_affine and t in self._results)
            if (layer := next(before, None)) is None:
                self.layers.append(layer := TrainableLayer(node.outputs[0].name, []))
            layer.positions.append(position)
            layer.parameters += usual
            self._results[node.outputs[0]] = layer

    def _is_scale_or_shift(self, node: Node, value: Array) -> bool:
        """Whether the constant is a vector, or the scalar bias of a layer with one channel."""
        if value.size == 1:
            follows_layer = not self._results.keys().isdisjoint(node.operands)
            return follows_layer and node.op == Add.name and node.outputs[0].shape[-1:] == (1,)
        return value.size in value.shape and bool(np.abs(value).max() < _LARGEST_BIAS)

    def _parameter(self, key: Hashable, tensor: Tensor, use: ParameterUse) -> Parameter:
        if key not in self._parameters:
            name = tensor.name
            if name in self._names or not name:
                name = f"{name}#{len(self._parameters)}"
            self._names.add(name)
            self._parameters[key] = Parameter(name, tensor)
        self._parameters[key].uses.append(use)
        return self._parameters[key]

    def chosen(self, wanted: int | Sequence[str] | frozenset[int] | None) -> list[Parameter]:
        """Returns the parameters of all layers, the last N, or those at names or positions."""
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
                remedy="train before quantizing, quantize with the last layers left in float32, "
                "or give a classifier a float head with --head new",
            )
        return _parameters_of(layers)

    def _named(self, pattern: str) -> list[Parameter]:
        every = self._parameters.values()
        exact = _parameters_of(layer for layer in self.layers if layer.name == pattern)
        found = exact or [p for p in every if p.name == pattern]
        found = found or [
            *_parameters_of(layer for layer in self.layers if fnmatchcase(layer.name, pattern)),
            *(p for p in every if p.trained_by_default and fnmatchcase(p.name, pattern)),
        ]
        if not found:
            names = [*(layer.name for layer in self.layers), *self._names]
            raise OptionError(
                f"no layer or float weights are named {pattern!r:.80}",
                remedy=nearest_hint(pattern, names) or "`roundel train MODEL --list` shows them",
            )
        return found


def _parameters_of(layers: Iterable[TrainableLayer]) -> list[Parameter]:
    return list(dict.fromkeys(p for layer in layers for p in layer.parameters))


def with_parameters(model: Model, tensors: Mapping[Parameter, Tensor]) -> Model:
    """Replaces the parameters by the given tensors, and removes the nodes that computed them."""
    new = {use: tensor for parameter, tensor in tensors.items() for use in parameter.uses}
    graphs = list(model.graphs)
    for index in {use.graph for use in new}:
        graph, replacements = graphs[index], {}
        nodes = []
        for position, node in enumerate(graph.nodes):
            inputs = [
                new.get(ParameterUse(index, position, n), t) for n, t in enumerate(node.inputs)
            ]
            replacements.update(
                {a: b for a, b in zip(node.inputs, inputs, strict=True) if a and b and a is not b}
            )
            nodes.append(replace(node, inputs=tuple(inputs)))
        graphs[index] = _without_orphans(replace(graph, nodes=tuple(nodes)), replacements)
    return replace(model, graphs=tuple(graphs))


def _without_orphans(graph: Graph, replacements: Mapping[Tensor, Tensor]) -> Graph:
    """Removes what only the replaced tensors needed. Each replacement takes the old index."""
    needed, orphans, kept = {*graph.inputs, *graph.outputs}, set(replacements), []
    for node in reversed(graph.nodes):
        if not orphans.isdisjoint(node.outputs) and needed.isdisjoint(node.outputs):
            orphans.update((*node.operands, *node.outputs))
        else:
            needed.update(node.operands)
            kept.append(node)
    gone = orphans - needed - {tensor for node in kept for tensor in node.outputs}
    listed = (replacements.get(t) if t in gone else t for t in graph.listed_tensors)
    return replace(graph, nodes=tuple(reversed(kept)), listed_tensors=tuple(filter(None, listed)))
