"""Rewrites FULLY_CONNECTED layers with 4-bit weights and a scale for each channel as convolutions.

tflite-micro takes such a layer, but applies one scale to all its channels. Its CONV_2D is right.
"""

from dataclasses import replace
from math import prod

import numpy as np

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.dims import is_static
from roundel.ops import make_node
from roundel.ops.core.shapes import Padding
from roundel.ops.nn.matmul import FullyConnected
from roundel.quantization.editing import NameAllocator, option


def with_int4_dense_as_convolutions(graph: Graph, names: NameAllocator) -> Graph:
    nodes = [new for node in graph.nodes for new in _rewritten(node, names)]
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=tuple(nodes))


def _rewritten(node: Node, names: NameAllocator) -> list[Node]:
    if node.op != FullyConnected.name:
        return [node]
    (x, weights, *bias), (output,) = node.operands, node.outputs
    is_affected = (x.dtype, weights.dtype) == (DType.INT8, DType.INT4) and weights.scales.size > 1
    # tflite-micro runs no dynamic shapes.
    if not is_affected or not is_static((*x.shape, *output.shape)):
        return [node]
    channels, depth = weights.static_shape
    rows = prod(x.static_shape) // depth

    def reshape(source: Tensor, result: Tensor) -> Node:
        shape = np.array(result.static_shape, np.int32)
        operands = [source, Tensor.constant(names.fresh(f"{result.name}_shape"), shape)]
        return make_node("RESHAPE", operands, result)

    image = replace(x, name=names.fresh(f"{x.name}_image"), shape=(1, rows, 1, depth))
    sums = replace(output, name=names.fresh(f"{output.name}_image"), shape=(1, rows, 1, channels))
    convolution = make_node(
        "CONV_2D",
        [image, replace(weights, shape=(channels, 1, 1, depth)), *bias],
        sums,
        padding=Padding.VALID,
        fused_activation_function=option(node, "fused_activation_function") or 0,
    )
    return [reshape(x, image), replace(convolution, origin=node.origin), reshape(sums, output)]
