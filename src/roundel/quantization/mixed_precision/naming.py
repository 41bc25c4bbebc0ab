"""Lets a configuration name layers as the user's file does, though the optimizer has fused them."""

from collections import Counter, defaultdict
from dataclasses import replace

from roundel.errors import OptionError
from roundel.ir import Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops.tensor.reshape_pad import Pad, PadV2
from roundel.quantization.editing import Names
from roundel.quantization.mixed_precision.precisions import named_layers
from roundel.quantization.scheme import Layer, Scheme


def with_distinct_names(model: Model) -> Model:
    """Inner results that share a name get a number, since layers and their records go by names.

    Converters can strip every name from a file.
    """
    tensors = [tensor for graph in model.graphs for tensor in graph.tensors]
    names = Names(tensor.name for tensor in tensors)
    counts = Counter(tensor.name for tensor in tensors if tensor.data is None)
    graph, distinct = model.main, {}
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        if counts[tensor.name] > 1 and tensor not in graph.outputs and not tensor.is_variable:
            distinct[tensor] = replace(tensor, name=names.fresh(tensor.name))
    return model.rewired(distinct) if distinct else model


def renamed(scheme: Scheme, original: Model, optimized: Model) -> Scheme:
    """The scheme for the optimized model, whose own names will do as well."""
    if not scheme.layers:
        return scheme
    heirs: dict[Node, list[Node]] = {}
    for before, after in zip(original.graphs, optimized.graphs, strict=True):
        heirs |= _heirs(before, after)

    def outputs(layer: Layer) -> list[str | Tensor]:
        try:
            nodes = named_layers(original, replace(scheme, layers=(layer,)))
        except OptionError:
            if len(layer.names) == 1:
                return list(layer.names)
            singly = (replace(layer, names=(name,), alternates=()) for name in layer.names)
            return [output for single in singly for output in outputs(single)]
        return [heir.outputs[0] for node in nodes for heir in heirs[node]]

    layers = tuple(replace(layer, names=tuple(outputs(layer))) for layer in scheme.layers)
    try:
        named_layers(optimized, replace(scheme, layers=layers))
    except OptionError:
        # A misspelt name is likelier to be near one of those that the user has seen.
        named_layers(original, scheme)
        raise
    return replace(scheme, layers=layers)


def _heirs(original: Graph, optimized: Graph) -> dict[Node, list[Node]]:
    """For each node, those that now do its work. There are none for one that had no effect."""
    by_origin: dict[int | None, list[Node]] = defaultdict(list)
    by_name: dict[str, list[Node]] = defaultdict(list)
    for node in (node for node in optimized.nodes if node.outputs):
        by_origin[node.origin] += [node] * (node.origin is not None)
        by_name[node.outputs[0].name].append(node)
    use_def, heirs = UseDef.of(original), {}
    for node in (node for node in original.nodes if node.outputs):
        heirs[node] = [*by_origin[node.origin], *by_name[node.outputs[0].name]]
        sources = [tensor for tensor in node.operands if tensor in use_def.producers]
        if not heirs[node] and len(sources) == 1 and not by_name[sources[0].name]:
            # Its input has gone too, so it went into the layer before it.
            heirs[node] = heirs[use_def.producers[sources[0]]] * (
                node.op not in (Pad.name, PadV2.name)
            )
    for node in reversed(list(heirs)):
        after = (heirs.get(reader, []) for t in node.outputs for reader in use_def.consumers(t))
        heirs[node] = heirs[node] or list(dict.fromkeys(heir for some in after for heir in some))
    return heirs
