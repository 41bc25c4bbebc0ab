"""Resolves a scheme's per-layer overrides to the precision of each node."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from roundel.errors import OptionError, nearest_hint
from roundel.ir import DType, Model, Node, Tensor
from roundel.quantization.scheme import NARROW_WEIGHTS, LayerOverride, Scheme


class Precision(NamedTuple):
    dtype: DType
    per_channel: bool = True
    #: The type of the weights, if it is not the usual one for `dtype`.
    weights: DType | None = None


FLOAT = Precision(DType.FLOAT32)
#: int8 weights, whose float inputs are quantized for each token as the model runs.
DYNAMIC = Precision(DType.FLOAT32, weights=DType.INT8)


def named_layers(model: Model, scheme: Scheme) -> dict[Node, Precision]:
    """Returns the precision of each node that the scheme overrides."""
    producers: dict[str | Tensor, list[Node]] = defaultdict(list)
    for node in model.all_nodes:
        for tensor in node.outputs:
            producers[tensor].append(node)
            producers[tensor.name].append(node)
    chosen: dict[Node, Precision] = {}
    for layer in scheme.layers:
        usual = "channel" if layer.dtype is DType.INT16 else scheme.granularity
        per_channel = (layer.granularity or usual) == "channel"
        precision = Precision(layer.dtype, per_channel, layer.weights)
        if layer.dtype is DType.FLOAT32:
            precision = DYNAMIC if layer.weights else FLOAT
        for name in _names_present(layer, producers, model):
            for node in producers[name]:
                if chosen.setdefault(node, precision) != precision:
                    raise OptionError(f"the configuration gives {node} two different settings")
    return chosen


def _names_present(
    layer: LayerOverride, producers: Mapping[str | Tensor, list[Node]], model: Model
) -> Sequence[str | Tensor]:
    missing = [str(name) for name in layer.names if name not in producers]
    fitting = {frozenset(n): n for n in layer.alternates if n and all(x in producers for x in n)}
    if not missing:
        return layer.names
    if len(fitting) == 1:
        return fitting.popitem()[1]
    problem = f"the configuration names the layer {missing[0]!r:.200}, which the model lacks"
    if fitting:
        raise OptionError(f"{problem}, and {len(fitting)} of its alternates fit")
    if any(tensor.name == missing[0] for tensor in model.all_tensors):
        raise OptionError(problem, remedy="a layer goes by its output, not an input or a constant")
    hint = nearest_hint(missing[0], (name for name in producers if isinstance(name, str)))
    raise OptionError(problem, remedy=hint or "a layer goes by the name of its output tensor")


def usual_precision(scheme: Scheme) -> Precision:
    if scheme.to == "dynamic":
        return DYNAMIC
    return Precision(scheme.dtype, scheme.granularity == "channel", NARROW_WEIGHTS.get(scheme.to))


def widened(model: Model, scheme: Scheme, nodes: list[Node], dtype: DType) -> Scheme:
    """Returns the scheme with the nodes in another type, but for those that it names already."""
    named = named_layers(model, scheme)
    outputs = tuple(node.outputs[0] for node in dict.fromkeys(nodes) if node not in named)
    return (
        replace(scheme, layers=(*scheme.layers, LayerOverride(outputs, dtype)))
        if outputs
        else scheme
    )
