"""Brings a model whose constants are compressed in any way back to plain float32."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.errors import UnsupportedError, located
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops import Operator, declaration_of
from roundel.ops.core.checks import has_scale
from roundel.ops.math.conversion import Dequantize, Quantize
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.nn.weighted import Arithmetic, WeightedSum
from roundel.ops.recurrent.projection import signed
from roundel.ops.recurrent.sequence import Recurrent
from roundel.ops.recurrent.svdf import Svdf
from roundel.ops.tensor.gather import EmbeddingLookup
from roundel.ops.tensor.reshape import Densify, Reshape, Transpose
from roundel.quantization.editing import rebuilt, with_options
from roundel.quantization.node_traits import copies_values

_F32 = DType.FLOAT32


def to_float(model: Model) -> Model:
    """Returns the model with float32 constants, and refuses one with quantized activations.

    Computed tensors stay the same objects, as does a model that needs no change.
    """
    model = with_float_constants(model)
    for graph in model.graphs:
        # A float model may still take or give integers, which it converts at once.
        integer_outputs = {t for n in graph.nodes if n.op == Quantize.name for t in n.outputs} & {
            *graph.outputs
        }
        computed = (t for node in graph.nodes for t in node.outputs if t not in integer_outputs)
        if quantized := next(filter(has_scale, computed), None):
            raise UnsupportedError(
                f"the model is quantized already, as tensor {quantized} shows",
                remedy="start from the float model",
            )
    return model


def with_float_constants(model: Model) -> Model:
    """Unpacks the constants of float layers, and leaves any integer layers as they are."""
    graphs = [_float_graph(graph) for graph in model.graphs]
    unchanged = all(new is old for new, old in zip(graphs, model.graphs, strict=True))
    return model if unchanged else rebuilt(model, graphs, {})


def is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None and not tensor.is_variable


def value_of(tensor: Tensor) -> Array:
    if (value := tensor.decoded.value) is None:
        raise UnsupportedError(f"tensor {tensor} is compressed in a way that Roundel cannot read")
    return value


def dequantized(tensor: Tensor) -> Tensor:
    """Returns a quantized or float16 constant as float32."""
    plain = Tensor.constant(tensor.name, value_of(tensor), tensor.quantization)
    result = Tensor(tensor.name, _F32, tensor.shape)
    (value,) = reference.evaluate(Node(Dequantize.name, (plain,), (result,)))
    return Tensor.constant(tensor.name, value)


def _float_graph(graph: Graph) -> Graph:
    plain = {
        tensor: Tensor.constant(tensor.name, value_of(tensor), tensor.quantization)
        for tensor in graph.tensors
        if is_constant(tensor) and tensor.decoded is not tensor
        if "sparsity" in tensor.extras or tensor.decoded.dtype is _F32
    }
    nodes: list[Node] = []
    shared: dict[tuple[Tensor, str], Tensor] = {}
    for node in _with_float_tables(graph):
        node = node if plain.keys().isdisjoint(node.operands) else node.rewired(plain)
        with located(node):
            if (
                _only_unpacks(node)
                and node.op == Dequantize.name
                and node.operands[0].dtype is _F32
            ):
                # Blockwise weights have been decoded already.
                plain[node.outputs[0]] = Tensor.constant(
                    node.outputs[0].name, value_of(node.operands[0])
                )
            elif _only_unpacks(node):
                operands = {tensor: tensor.decoded for tensor in node.operands}
                results = reference.evaluate(node.rewired(operands))
                for tensor, value in zip(node.outputs, results, strict=True):
                    plain[tensor] = reference.with_value(tensor, value)
            else:
                nodes.append(_with_float_weights(node, shared))
    if tuple(nodes) == graph.nodes and plain.keys().isdisjoint(graph.outputs):
        return graph
    return replace(graph, nodes=tuple(nodes), outputs=tuple(plain.get(t, t) for t in graph.outputs))


def _only_unpacks(node: Node) -> bool:
    """Whether the node only decodes a constant, or is a transpose or reshape of one."""
    rearranges = node.op in (Transpose.name, Reshape.name) and node.outputs[0].dtype is _F32
    return (rearranges or node.op in (Dequantize.name, Densify.name)) and all(
        map(is_constant, node.operands)
    )


def _with_float_tables(graph: Graph) -> list[Node]:
    """DEQUANTIZE(GATHER(table)) = GATHER(the table in float32)"""
    lookups = {
        node.outputs[0]: (node, table)
        for node in graph.nodes
        if copies_values(node) and len(node.outputs) == 1 and node.outputs[0] not in graph.outputs
        for table in node.operands
        if is_constant(table) and (table.dtype is DType.FLOAT16 or has_scale(table))
        if table.dtype is node.outputs[0].dtype
    }
    for node in graph.nodes:
        for tensor in node.operands if node.op != Dequantize.name else ():
            lookups.pop(tensor, None)
    nodes = []
    for node in graph.nodes:
        if node.op == Dequantize.name and node.operands[0] in lookups:
            lookup, table = lookups[node.operands[0]]
            nodes.append(replace(lookup.rewired({table: dequantized(table)}), outputs=node.outputs))
        elif lookups.keys().isdisjoint(node.outputs):
            nodes.append(node)
    return nodes


def _with_float_weights(node: Node, shared: dict[tuple[Tensor, str], Tensor]) -> Node:
    declaration = declaration_of(node)
    has_weights = issubclass(
        declaration, WeightedSum | Recurrent | Svdf | BatchMatMul | EmbeddingLookup
    )
    if not has_weights or node.outputs[0].dtype is not _F32:
        return node
    operator = declaration(node.rewired({tensor: tensor.decoded for tensor in node.operands}))
    packed = [
        tensor
        for tensor in node.operands
        if is_constant(tensor) and (tensor.dtype is DType.FLOAT16 or has_scale(tensor.decoded))
    ]
    if isinstance(operator, WeightedSum) and operator.has_shuffled_weights:
        packed.append(node.operands[1])
    for tensor in packed:
        if (tensor, node.op) not in shared:
            values = _real_weights(operator, tensor.decoded).astype(np.float32)
            shared[tensor, node.op] = Tensor.constant(tensor.name, values)
    floats = node.rewired({tensor: shared[tensor, node.op] for tensor in packed})
    return with_options(floats, weights_format=0) if packed else node


def _real_weights(operator: Operator, tensor: Tensor) -> Array:
    """Dequantizes weights by the operator's own axis of scales and rule for zero points."""
    stored = value_of(tensor)
    if isinstance(operator, WeightedSum) and tensor is operator.operands[1]:
        weights = operator.plain_weights(stored)
        is_hybrid = operator.arithmetic is Arithmetic.HYBRID
        return weights * operator.along_channels(tensor.scales) if is_hybrid else weights
    if tensor.dtype is DType.FLOAT16:
        return stored
    zero_points, axis = np.zeros(1, np.int64), 0
    if isinstance(operator, EmbeddingLookup):
        stored, zero_points = stored.view(operator.stored_type.numpy), operator.zero_points
    else:
        stored = signed(stored)
    if isinstance(operator, BatchMatMul):
        axis = tensor.rank - 2 if operator.adjoint_rhs else tensor.rank - 1
    broadcast_shape = (-1, *[1] * (tensor.rank - 1 - axis))
    return np.asarray(
        (stored - zero_points.reshape(broadcast_shape)) * tensor.scales.reshape(broadcast_shape)
    )


def floats_in(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype is _F32]
