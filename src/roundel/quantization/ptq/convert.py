"""Turns a float model and the ranges of its tensors into a quantized model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import atanh
from types import MappingProxyType

from roundel.errors import OptionError
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ops import declaration_of
from roundel.ops.core.inference import check_model
from roundel.ops.core.linking import without_fused_tanh
from roundel.quantization.calibration.ranges import Range, Ranges, is_usable, recorded
from roundel.quantization.editing import option, rebuilt, with_nodes
from roundel.quantization.floats import floats_in, is_constant, to_float, value_of
from roundel.quantization.mixed_precision.precisions import Precision, named_layers
from roundel.quantization.ptq.constants import Constants
from roundel.quantization.ptq.plan import Plan
from roundel.quantization.ptq.qparams import QParams, extremes
from roundel.quantization.ptq.rewriter import Rewriter
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer, hybrid_layers
from roundel.quantization.scheme import LAYER_TYPES, Scheme

#: A tanh is within half an output step of ±1 beyond the atanh of this, by the width of a step.
_FLAT_TANH = {1: 1 - 2.0**-8, 2: 1 - 2.0**-16}


@dataclass(frozen=True)
class Quantized:
    model: Model
    #: The float model's nodes that stay float without being asked to, each with the reason.
    left_float: Mapping[Node, str]
    #: What each of its float activations has become.
    tensors: Mapping[Tensor, Tensor]
    #: Its quantized convolutions and FULLY_CONNECTED layers, by their outputs.
    layers: Mapping[Tensor, WeightedLayer]


def apply(
    model: Model,
    ranges: Ranges | None,
    scheme: Scheme,
    adjustments: Mapping[Tensor, Adjustment] = MappingProxyType({}),
    trained_qparams: Mapping[Tensor, QParams] = MappingProxyType({}),
) -> Quantized:
    """Without `ranges`, they are those that the model records.

    `adjustments` go by a layer's output, and change no scale. `trained_qparams` are those that some
    tensors were trained for, which they get in place of the one for their range.
    """
    model = to_float(model)
    if scheme.weights_only:
        return _with_quantized_weights(model, scheme, adjustments)
    known = recorded(model) if ranges is None else dict(ranges)
    main = model.main
    computed = floats_in([*main.inputs, *(t for node in main.nodes for t in node.outputs)])
    if computed and known.keys().isdisjoint(computed):
        raise OptionError(
            f"no range is recorded for tensor {computed[0]} or any other",
            remedy="calibrate the model first",
        )
    named = named_layers(model, scheme)
    origins: dict[Node, Node] = {}
    graphs = [_without_tanh(graph, known, named, origins, scheme) for graph in model.graphs]
    refused: dict[Node, str] = {}
    while True:
        constants = Constants(model, save_min_max=scheme.save_min_max)
        plans = [Plan(graph, known, scheme, named, refused, trained_qparams) for graph in graphs]
        rewriters = [
            Rewriter(plan, *_interface(model, index, known, scheme), adjustments, constants)
            for index, plan in enumerate(plans)
        ]
        rewritten = [rewriter.graph() for rewriter in rewriters]
        if not any(rewriter.refused for rewriter in rewriters):
            break
        refused |= {node: why for r in rewriters for node, why in r.refused.items()}
    tensors = {old: new for rewriter in rewriters for old, new in rewriter.tensors.items()}
    result = rebuilt(model, rewritten, tensors)
    check_model(result)
    reasons = {
        origins.get(n, n): p.reasons[n] for p in plans for n in p.graph.nodes if n in p.reasons
    }
    layers = {output: layer for r in rewriters for output, layer in r.layers.items()}
    return Quantized(result, reasons, tensors, layers)


def _with_quantized_weights(
    model: Model, scheme: Scheme, adjustments: Mapping[Tensor, Adjustment]
) -> Quantized:
    constants = Constants(model, save_min_max=scheme.save_min_max)
    changed, reasons, layers = {}, {}, {}
    for node, layer in hybrid_layers(model, scheme):
        if isinstance(layer, str):
            reasons[node] = layer
        else:
            layers[layer.output] = layer
            changed[node] = layer.quantized(adjustments.get(layer.output, Adjustment()), constants)
    tensors = {t: t for g in model.graphs for t in floats_in(g.tensors) if not is_constant(t)}
    return Quantized(with_nodes(model, changed), reasons, tensors, layers)


def _without_tanh(
    graph: Graph,
    ranges: dict[Tensor, Range],
    named: dict[Node, Precision],
    origins: dict[Node, Node],
    scheme: Scheme,
) -> Graph:
    """No integer kernel has a fused TANH. Adds the parts to the three tables."""
    nodes = []
    for node in graph.nodes:
        parts = without_fused_tanh(node)
        if len(parts) > 1:
            (linear,), (output,) = (part.outputs for part in parts)
            renamed = {linear: replace(linear, name=f"{linear.name}_linear", quantization=None)}
            parts = [part.rewired(renamed) for part in parts]
            origins |= dict.fromkeys(parts, node)
            if node in named:
                named |= dict.fromkeys(parts, named[node])
            if output in ranges and is_usable(ranges[output]):
                dtype = named[node].dtype if node in named else scheme.dtype
                flat = _FLAT_TANH[min(dtype.numpy.itemsize, 2)]
                low, high = (atanh(min(max(end, -flat), flat)) for end in ranges[output])
                ranges[renamed[linear]] = low, high
        nodes += parts
    return replace(graph, nodes=tuple(nodes))


def _interface(
    model: Model, index: int, ranges: Ranges, scheme: Scheme
) -> tuple[list[DType], list[DType]]:
    """The types of a graph's inputs and outputs. They stay as they are if a node runs it."""
    graph = model.graphs[index]
    called = {
        option(node, name)
        for other in model.graphs
        for node in other.nodes
        for name in declaration_of(node).subgraph_options
    }
    if index in called or index not in (0, *(signature.graph for signature in model.signatures)):
        return [t.dtype for t in graph.inputs], [t.dtype for t in graph.outputs]
    written = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}

    def can_be_quantized(tensor: Tensor) -> bool:
        if is_constant(tensor):
            low, high = extremes(value_of(tensor))
            return is_usable((low.item(), high.item()))
        is_known = tensor in ranges and is_usable(ranges[tensor])
        return is_known and tensor in written and not tensor.is_variable

    def types(side: str, tensors: Sequence[Tensor], given: Sequence[DType]) -> list[DType]:
        # A list speaks of the main graph.
        given = () if index and len(given) > 1 else given
        if len(given) not in (0, 1, len(tensors)):
            raise OptionError(
                f"there are {len(given)} {side} types, but the model has {len(tensors)} {side}s"
            )
        chosen = []
        for number, tensor in enumerate(tensors):
            wanted = given[number % len(given)] if given else scheme.dtype
            if tensor.dtype is not DType.FLOAT32:
                wanted = tensor.dtype
            elif wanted not in LAYER_TYPES:
                raise OptionError(f"the {side} {tensor} cannot become {wanted}")
            elif wanted is not DType.FLOAT32 and not can_be_quantized(tensor):
                if given and not index:
                    problem = f"the {side} {tensor} has no finite range, so cannot become {wanted}"
                    raise OptionError(problem, remedy="give it the type float32")
                wanted = DType.FLOAT32
            chosen.append(wanted)
        return chosen

    inputs = types("input", graph.inputs, scheme.input_type)
    return inputs, types("output", graph.outputs, scheme.output_type)
