"""Gives a quantized graph a float32 interface."""

from dataclasses import replace

from roundel.ir import DType, Graph, Tensor
from roundel.ops import make_node
from roundel.ops.core.checks import QUANTIZED_TYPES


def with_float_io(graph: Graph) -> Graph:
    """Quantizes inputs and dequantizes outputs. Plain integers, such as indices, stay."""

    def as_float(tensor: Tensor) -> Tensor:
        if tensor.dtype in QUANTIZED_TYPES and tensor.is_quantized and tensor.scale:
            return Tensor(tensor.name, DType.FLOAT32, tensor.shape)
        return tensor

    inputs, outputs = tuple(map(as_float, graph.inputs)), tuple(map(as_float, graph.outputs))
    before = [
        make_node("QUANTIZE", [real], stored)
        for real, stored in zip(inputs, graph.inputs, strict=True)
        if real is not stored
    ]
    after = [
        make_node("DEQUANTIZE", [stored], real)
        for real, stored in zip(outputs, graph.outputs, strict=True)
        if real is not stored
    ]
    return replace(graph, inputs=inputs, outputs=outputs, nodes=(*before, *graph.nodes, *after))
