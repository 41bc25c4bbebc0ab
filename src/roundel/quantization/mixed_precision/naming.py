"""Lets a configuration name layers as the user's file does, though the optimizer has fused them."""

from collections import Counter, defaultdict
from dataclasses import replace

from roundel.errors import OptionError
from roundel.ir import Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops.tensor.pad import Pad, PadV2
from roundel.quantization.editing import NameAllocator
from roundel.quantization.mixed_precision.precisions import named_layers
from roundel.quantization.scheme import LayerOverride, Scheme


def with_distinct_names(model: Model) -> Model:
    """Inner results that share a name get a number, since layers and their records go by names.

    Converters can strip every name from a file.
    """
    tensors = model.all_tensors
    names = NameAllocator(tensor.name for tensor in tensors)
    counts = Counter(tensor.name for tensor in tensors if tensor.data is None)
    graph, distinct = model.main, {}
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        if counts[tensor.name] > 1 and tensor not in graph.outputs and not tensor.is_variable:
            distinct[tensor] = replace(tensor, name=names.fresh(tensor.name))
    return model.rewired(distinct) if distinct else model


def rename_layers(scheme: Scheme, original: Model, optimized: Model) -> Scheme:
    """Translates a scheme's layer names to the optimized model, whose own are accepted too."""
    if not scheme.layers:
        return scheme
    successors: dict[Node, list[Node]] = {}
    for before, after in zip(original.graphs, optimized.graphs, strict=True):
        successors |= _successors(before, after)

    def outputs(layer: LayerOverride) -> list[str | Tensor]:
        try:
            nodes = named_layers(original, replace(scheme, layers=(layer,)))
        except OptionError:
            if len(layer.names) == 1:
                return list(layer.names)
            singly = (replace(layer, names=(name,), alternates=()) for name in layer.names)
            return [output for single in singly for output in outputs(single)]
        return [successor.outputs[0] for node in nodes for successor in successors[node]]

    layers = tuple(replace(layer, names=tuple(outputs(layer))) for layer in scheme.layers)
    try:
        named_layers(optimized, replace(scheme, layers=layers))
    except OptionError:
        # A misspelt name is likelier to be near one of those that the user has seen.
        named_layers(original, scheme)
        raise
    return replace(scheme, layers=layers)


def _successors(original: Graph, optimized: Graph) -> dict[Node, list[Node]]:
    """Maps each node to those that now do its work. There are none if it had no effect."""
    by_origin: dict[int | None, list[Node]] = defaultdict(list)
    by_name: dict[str, list[Node]] = defaultdict(list)
    for node in (node for node in optimized.nodes if node.outputs):
        if node.origin is not None:
            by_origin[node.origin].append(node)
        by_name[node.outputs[0].name].append(node)
    use_def, successors = UseDef.of(original), {}
    for node in (node for node in original.nodes if node.outputs):
        successors[node] = [*by_origin[node.origin], *by_name[node.outputs[0].name]]
        sources = [tensor for tensor in node.operands if tensor in use_def.producers]
        if not successors[node] and len(sources) == 1 and not by_name[sources[0].name]:
            # Its input has gone too, so it went into the layer before it. A pad goes forwards.
            is_pad = node.op in (Pad.name, PadV2.name)
            successors[node] = [] if is_pad else list(successors[use_def.producers[sources[0]]])
    for node in reversed(list(successors)):
        after = (
            successors.get(reader, []) for t in node.outputs for reader in use_def.consumers(t)
        )
        successors[node] = successors[node] or list(
            dict.fromkeys(successor for some in after for successor in some)
        )
    return successors
