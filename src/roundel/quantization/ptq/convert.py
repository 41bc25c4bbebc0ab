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
from roundel.quantization.calibration.ranges import (
    Range,
    Ranges,
    constant_range,
    is_usable,
    recorded_ranges,
)
from roundel.quantization.editing import option, rebuilt, with_nodes
from roundel.quantization.floats import floats_in, is_constant, to_float
from roundel.quantization.mixed_precision.precisions import Precision, named_layers
from roundel.quantization.ptq.constants import QuantizedConstants
from roundel.quantization.ptq.int4_dense import with_int4_dense_as_convolutions
from roundel.quantization.ptq.plan import PrecisionPlan
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.ptq.rewriter import QuantizingRewriter
from roundel.quantization.ptq.weights import Refine, WeightedLayer, hybrid_layers, unrefined
from roundel.quantization.scheme import LAYER_TYPES, Scheme
from roundel.quantization.subgraphs.boundaries import Boundaries, cell_precisions
from roundel.quantization.subgraphs.cells import Cells
from roundel.quantization.subgraphs.junctions import loop_control, with_subgraphs
from roundel.quantization.subgraphs.observed import unobserved_nodes

#: A tanh is within half an output step of ±1 beyond the atanh of this, by the width of a step.
_FLAT_TANH = {1: 1 - 2.0**-8, 2: 1 - 2.0**-16}


@dataclass(frozen=True)
class ConvertedModel:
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
    refine: Refine = unrefined,
    trained_qparams: Mapping[Tensor, QParams] = MappingProxyType({}),
) -> ConvertedModel:
    """Quantizes a model by its tensors' ranges, by default those that it records.

    `refine` gives each weighted layer its adjustment. `trained_qparams` come from
    quantization-aware training, and overrule a tensor's range. A node whose scales fail its
    operator's checks is made float, and the model is planned again.
    """
    model = to_float(model)
    if scheme.weights_only:
        return _with_quantized_weights(model, scheme, refine)
    all_ranges = recorded_ranges(model) if ranges is None else dict(ranges)
    main = model.main
    computed = floats_in([*main.inputs, *(t for node in main.nodes for t in node.outputs)])
    if computed and all_ranges.keys().isdisjoint(computed):
        raise OptionError(
            f"no range is recorded for tensor {computed[0]} or any other",
            remedy="calibrate the model first",
        )
    overrides = named_layers(model, scheme)
    origins: dict[Node, Node] = {}
    graphs = [
        _without_tanh(graph, all_ranges, overrides, origins, scheme) for graph in model.graphs
    ]
    split = replace(model, graphs=tuple(graphs))
    # Training has chosen the scales, and with them the types.
    cells = Cells(split, wanted=scheme.follows_tflite and not trained_qparams)
    overrides = cell_precisions(cells, scheme) | with_subgraphs(split, overrides)
    refused = loop_control(split) | unobserved_nodes(split, all_ranges)
    while True:
        constants = QuantizedConstants(model, save_min_max=scheme.save_min_max)
        pinned = dict(trained_qparams)
        plans = [
            PrecisionPlan(graph, all_ranges, scheme, overrides, refused, pinned, cells)
            for graph in graphs
        ]
        precisions = {node: found for plan in plans for node, found in plan.precisions.items()}
        boundaries = Boundaries(cells, precisions, all_ranges, scheme)
        if floats := {n: why for n, why in boundaries.float_nodes().items() if n not in precisions}:
            refused |= floats
            continue
        pinned |= boundaries.pinned
        rewriters = [
            QuantizingRewriter(
                plan,
                *_interface(model, index, all_ranges, plan, boundaries),
                refine,
                constants,
                boundaries,
                index,
            )
            for index, plan in enumerate(plans)
        ]
        rewritten = [rewriter.graph() for rewriter in rewriters]
        if not any(rewriter.refused for rewriter in rewriters):
            break
        refused |= {node: why for r in rewriters for node, why in r.refused.items()}
    tensors = {old: new for rewriter in rewriters for old, new in rewriter.tensors.items()}
    rewritten = [with_int4_dense_as_convolutions(graph, constants.names) for graph in rewritten]
    result = rebuilt(model, rewritten, tensors)
    check_model(result)
    reasons = {
        origins.get(n, n): p.reasons[n] for p in plans for n in p.graph.nodes if n in p.reasons
    }
    layers = {output: layer for r in rewriters for output, layer in r.layers.items()}
    return ConvertedModel(result, reasons, tensors, layers)


def _with_quantized_weights(model: Model, scheme: Scheme, refine: Refine) -> ConvertedModel:
    constants = QuantizedConstants(model, save_min_max=scheme.save_min_max)
    changed, reasons, layers = {}, {}, {}
    for node, layer in hybrid_layers(model, scheme):
        if isinstance(layer, str):
            reasons[node] = layer
        else:
            refined, adjustment = refine(layer)
            layers[layer.output] = refined
            changed[node] = refined.quantized(adjustment, constants)
    tensors = {t: t for g in model.graphs for t in floats_in(g.tensors) if not is_constant(t)}
    return ConvertedModel(with_nodes(model, changed), reasons, tensors, layers)


def _without_tanh(
    graph: Graph,
    ranges: dict[Tensor, Range],
    overrides: dict[Node, Precision],
    origins: dict[Node, Node],
    scheme: Scheme,
) -> Graph:
    """Splits off each fused TANH, which no integer kernel has, and updates the three tables."""
    nodes = []
    for node in graph.nodes:
        parts = without_fused_tanh(node)
        if len(parts) > 1:
            (linear,), (output,) = (part.outputs for part in parts)
            renamed = {linear: replace(linear, name=f"{linear.name}_linear", quantization=None)}
            parts = [part.rewired(renamed) for part in parts]
            origins |= dict.fromkeys(parts, node)
            if node in overrides:
                overrides |= dict.fromkeys(parts, overrides[node])
            if output in ranges and is_usable(ranges[output]):
                dtype = overrides[node].dtype if node in overrides else scheme.dtype
                flat = _FLAT_TANH[min(dtype.numpy.itemsize, 2)]
                low, high = (atanh(min(max(end, -flat), flat)) for end in ranges[output])
                ranges[renamed[linear]] = low, high
        nodes += parts
    return replace(graph, nodes=tuple(nodes))


def _interface(
    model: Model, index: int, ranges: Ranges, plan: PrecisionPlan, boundaries: Boundaries
) -> tuple[list[DType], list[DType]]:
    """Returns the types of a graph's inputs and outputs. A subgraph's are its junctions'."""
    graph, scheme = model.graphs[index], plan.scheme
    if index in (junctions := boundaries.junctions).inputs:
        return boundaries.types(junctions.inputs[index]), boundaries.types(junctions.outputs[index])
    called = {
        option(node, name)
        for other in model.graphs
        for node in other.nodes
        for name in declaration_of(node).subgraph_options
    }
    if index in called or index not in model.entry_points:
        return [t.dtype for t in graph.inputs], [t.dtype for t in graph.outputs]
    written = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}

    def can_be_quantized(tensor: Tensor) -> bool:
        if is_constant(tensor):
            return is_usable(constant_range(tensor))
        is_known = tensor in ranges and is_usable(ranges[tensor])
        return is_known and tensor in written and not tensor.is_variable

    def types(side: str, tensors: Sequence[Tensor], requested: Sequence[DType]) -> list[DType]:
        # A list of several types applies only to the main graph.
        requested = () if index and len(requested) > 1 else requested
        if len(requested) not in (0, 1, len(tensors)):
            raise OptionError(
                f"there are {len(requested)} {side} types, but the model has {len(tensors)} {side}s"
            )
        chosen = []
        for number, tensor in enumerate(tensors):
            usual = (boundaries.port_type(tensor) if scheme.is_automatic else None) or scheme.dtype
            target = requested[number % len(requested)] if requested else usual
            if tensor.dtype is not DType.FLOAT32:
                target = tensor.dtype
            elif target not in LAYER_TYPES:
                raise OptionError(f"the {side} {tensor} cannot become {target}")
            elif not requested and usual is scheme.dtype and tensor in plan.float_tensors:
                target = DType.FLOAT32
            elif target is not DType.FLOAT32 and not can_be_quantized(tensor):
                if requested and not index:
                    problem = f"the {side} {tensor} has no finite range, so cannot become {target}"
                    raise OptionError(problem, remedy="give it the type float32")
                target = DType.FLOAT32
            chosen.append(target)
        return chosen

    inputs = types("input", graph.inputs, scheme.input_type)
    return inputs, types("output", graph.outputs, scheme.output_type)
