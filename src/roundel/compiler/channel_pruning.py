"""Prunes dead channels: those of integer layers that are only ever multiplied by zero weights.

Training with weight decay leaves many. Every output stays exactly as it was.
"""

from dataclasses import replace

import numpy as np

from roundel.ir import Array, DType, Graph, Node, Tensor
from roundel.ir.dims import ceil_div
from roundel.ops import Operator, bind
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.pooling import AveragePool2D, MaxPool2D
from roundel.ops.nn.weighted import Arithmetic, Weighted
from roundel.ops.tensor.pad import Pad

#: Kernels load four channels at a time.
_MULTIPLE = 4


def without_unread_channels(graph: Graph) -> Graph:
    """Returns the graph with dead channels removed from its activations and weights."""
    operators = [bind(node) for node in graph.nodes]
    #: For each tensor that could be narrowed, the output of the layer that makes its channels.
    origins: dict[Tensor, Tensor] = {}
    for op in operators:
        if _mixes_channels(op):
            origins[op.output] = op.output
        elif _is_channelwise(op) and op.node.operands[0] in origins:
            origins[op.output] = origins[op.node.operands[0]]
    kept = _live_channels(graph, operators, origins)
    narrowed = {
        tensor: replace(tensor, shape=(*tensor.shape[:-1], len(kept[origin])))
        for tensor, origin in origins.items()
        if len(kept[origin]) != tensor.shape[-1]
    }
    channels = {tensor: kept[origins[tensor]] for tensor in narrowed}
    nodes = (_with_fewer_weights(op, channels).rewired(narrowed) for op in operators)
    return replace(graph, nodes=tuple(nodes)) if narrowed else graph


def _has_integer_constants(op: Weighted) -> bool:
    constants = op.node.operands[1:]
    is_integer = op.arithmetic in (Arithmetic.INTEGER, Arithmetic.WIDE)
    is_plain = not op.has_shuffled_weights and 0 not in op.weights.shape
    return is_integer and is_plain and all(tensor.value is not None for tensor in constants)


def _mixes_channels(op: Operator) -> bool:
    return (
        isinstance(op, Conv2D | FullyConnected)
        and op.x.shape[-1:] == op.weights.shape[-1:]
        and _has_integer_constants(op)
    )


def _is_channelwise(op: Operator) -> bool:
    if isinstance(op, DepthwiseConv2D):
        return op.channels == op.x.shape[3] and _has_integer_constants(op)
    if type(op) is Pad:
        return op.paddings.value is not None and op.pads[-1] == (0, 0)
    return isinstance(op, AveragePool2D | MaxPool2D)


def _live_channels(
    graph: Graph, operators: list[Operator], origins: dict[Tensor, Tensor]
) -> dict[Tensor, Array]:
    """Returns, for each layer that produces channels, the numbers of those to keep."""
    read = {origin: np.zeros(origin.static_shape[-1], bool) for origin in origins.values()}
    kept: dict[Tensor, Array] = {}

    def mark_live(tensor: Tensor, channels: Array | bool) -> None:
        if tensor in origins:
            read[origins[tensor]] |= channels

    for tensor in graph.outputs:
        mark_live(tensor, True)
    for op in reversed(operators):
        if isinstance(op, Weighted) and op.output in read:
            is_live = read[op.output]
            count = ceil_div(max(int(is_live.sum()), 1), _MULTIPLE) * _MULTIPLE
            kept[op.output] = np.sort(np.argsort(~is_live, kind="stable")[:count])
            assert op.weights.value is not None
            filters = op.plain_weights(op.weights.value)[is_live]
            mark_live(op.x, np.count_nonzero(filters.reshape(-1, filters.shape[-1]), axis=0) > 0)
        elif not any(tensor in origins for tensor in op.outputs):
            for tensor in op.node.operands:
                mark_live(tensor, True)
    return kept


def _with_fewer_weights(op: Operator, channels: dict[Tensor, Array]) -> Node:
    if not isinstance(op, Weighted) or not (op.x in channels or op.output in channels):
        return op.node
    weights, bias = op.weights, op.bias
    if op.output in channels:
        weights = _select(weights, channels[op.output], op.channel_axis, op.channel_axis)
        if bias:
            bias = _select(replace(bias, shape=(bias.size,)), channels[op.output], 0, 0)
    if op.x in channels and not isinstance(op, DepthwiseConv2D):
        weights = _select(weights, channels[op.x], weights.rank - 1, op.channel_axis)
    return replace(op.node, inputs=(op.x, weights, bias))


def _select(constant: Tensor, entries: Array, axis: int, scaled_axis: int) -> Tensor:
    """Keeps some entries of a constant's axis, with their scales if it is `scaled_axis`."""
    assert constant.value is not None
    quantization = constant.quantization
    if quantization and axis == scaled_axis:
        scales, zero_points = (
            numbers[entries] if numbers.size == constant.shape[axis] else numbers
            for numbers in (quantization.scales, quantization.zero_points)
        )
        quantization = replace(quantization, scales=scales, zero_points=zero_points)
    make = Tensor.int4_constant if constant.file_dtype is DType.INT4 else Tensor.constant
    return make(constant.name, constant.value.take(entries, axis), quantization).decoded
