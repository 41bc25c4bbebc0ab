"""Quantizes a model in which custom ONNXQuantizeLinear and ONNXDequantizeLinear give the scales."""

from collections import Counter
from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.errors import UnsupportedError, located
from roundel.ir import DType, Graph, Model, Node, Quantization, Tensor
from roundel.ops.core.checks import QUANTIZED_TYPES, expect, resolve_axis
from roundel.ops.core.custom_options import custom_options
from roundel.ops.nn.pooling import MaxPool2D
from roundel.ops.tensor.reshape import Reshape, Transpose
from roundel.quantization.editing import input_named, rebuilt
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.node_traits import copies_values, is_weighted
from roundel.quantization.ptq.convert import apply
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import LayerOverride, Scheme

_QUANTIZE, _DEQUANTIZE = "ONNXQuantizeLinear", "ONNXDequantizeLinear"


def quantize_onnx_fq_model(model: Model) -> Model:
    """Removes the QDQ pairs, whose inputs take their parameters. Other tensors stay float."""
    trained_qparams: dict[Tensor, QParams] = {}
    model = rebuilt(model, [_without_pairs(graph, trained_qparams) for graph in model.graphs], {})
    nodes = model.all_nodes
    for node in nodes:
        source = next(iter(floats_in(node.operands)), None)
        if (copies_values(node) or node.op == MaxPool2D.name) and source in trained_qparams:
            trained_qparams = dict.fromkeys(node.outputs, trained_qparams[source]) | trained_qparams
    ranges = {
        t: (g.ends[0].item(), g.ends[1].item())
        for t, g in trained_qparams.items()
        if t.data is None
    }
    if not ranges:
        raise UnsupportedError(f"the model has no {_QUANTIZE} that an {_DEQUANTIZE} follows")
    layers = tuple(
        LayerOverride(
            node.outputs,
            qparams.dtype,
            None if qparams.dtype is DType.INT16 else _granularity(node),
        )
        for node in nodes
        if node.outputs and (qparams := trained_qparams.get(node.outputs[0]))
    )
    inputs, outputs = (
        tuple(trained_qparams[t].dtype if t in ranges else DType.FLOAT32 for t in side)
        for side in (model.main.inputs, model.main.outputs)
    )
    ((usual, _),) = Counter(trained_qparams[tensor].dtype for tensor in ranges).most_common(1)
    return apply(
        model,
        ranges,
        Scheme(str(usual), "channel", inputs, outputs, layers),
        trained_qparams=trained_qparams,
    ).model


def _granularity(node: Node) -> str:
    weights = input_named(node, "weights") if is_weighted(node) else None
    has_channel_scales = weights and not (weights.is_quantized and weights.scales.size == 1)
    return "channel" if has_channel_scales else "layer"


def _without_pairs(graph: Graph, trained_qparams: dict[Tensor, QParams]) -> Graph:
    """Makes constants floats that carry their parameters, and records each per-tensor scale."""
    before: dict[Tensor, tuple[Tensor, QParams]] = {}
    moved: dict[Tensor, Tensor] = {}
    nodes = []
    for original in graph.nodes:
        node = original.rewired(moved)
        with located(node):
            if node.custom_code == _QUANTIZE:
                before[node.outputs[0]] = node.operands[0], _qparams(node)
            elif node.custom_code == _DEQUANTIZE:
                source, qparams = _source(node, before)
                moved[node.outputs[0]] = source
                if qparams.scales.size == 1:
                    trained_qparams.setdefault(source, qparams)
            elif not before.keys().isdisjoint(node.operands):
                raise UnsupportedError(f"it reads what an {_QUANTIZE} gives, in place of floats")
            elif node.op in (Transpose.name, Reshape.name) and all(map(is_constant, node.operands)):
                (value,), (output,) = reference.evaluate(node), node.outputs
                moved[output] = Tensor.constant(output.name, value, node.operands[0].quantization)
            else:
                nodes.append(node)
    if not before.keys().isdisjoint(graph.outputs):
        raise UnsupportedError(f"an output comes from an {_QUANTIZE}, with no {_DEQUANTIZE} after")
    return replace(graph, nodes=tuple(nodes), outputs=tuple(moved.get(t, t) for t in graph.outputs))


def _qparams(node: Node) -> QParams:
    expect(
        len(node.operands) == 3 and len(node.outputs) == 1, "it should have 3 inputs and 1 output"
    )
    x, scale, zero_point = node.operands
    expect(is_constant(scale) and is_constant(zero_point), "its parameters are not constants")
    is_integer = zero_point.dtype in (*QUANTIZED_TYPES, DType.INT32)
    expect(scale.dtype is DType.FLOAT32 and is_integer, "its parameters are of the wrong types")
    scales, zero_points = value_of(scale).reshape(-1), value_of(zero_point).reshape(-1)
    axis = custom_options(node, ["axis"]).get("axis", 0) if scales.size != 1 else 0
    expect(isinstance(axis, int), "option `axis` is not a whole number")
    axis = resolve_axis(axis, x) if scales.size != 1 else 0
    expect(
        (scales.size == 1 or scales.size == x.shape[axis]) and zero_points.size == scales.size,
        f"its scales and zero points do not fit tensor {x}",
    )
    expect((np.isfinite(scales) & (scales > 0)).all(), "it has a scale that is not positive")
    return QParams.of(zero_point.dtype, scales, zero_points, axis)


def _source(node: Node, before: dict[Tensor, tuple[Tensor, QParams]]) -> tuple[Tensor, QParams]:
    """Returns the float tensor that an ONNXDequantizeLinear stands for, and its qparams."""
    qparams, stored = _qparams(node), node.operands[0]
    source, earlier = before.get(stored, (stored, qparams))
    if is_constant(source):
        values = value_of(source) if source is stored else earlier.round(value_of(source))
        # Only uint8 weights have any use for a zero point.
        zero_points = qparams.zero_points + (128 if qparams.dtype is DType.INT8 else 0)
        carried = Quantization.of(qparams.scales, zero_points, qparams.axis)
        return Tensor.constant(source.name, qparams.real(values), carried), qparams
    if source is stored or earlier.key != qparams.key:
        raise UnsupportedError(f"it does not follow an {_QUANTIZE} with the same parameters")
    if qparams.scales.size > 1 or qparams.dtype not in QUANTIZED_TYPES:
        raise UnsupportedError(
            f"an activation cannot be {qparams.dtype} with {qparams.scales.size} scales"
        )
    return source, qparams
