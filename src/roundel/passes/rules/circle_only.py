"""The operators that only Circle has, in terms of those that LiteRT has. See also recurrences."""

from dataclasses import replace

import numpy as np

from roundel.ir import DType, Model, Node, Tensor
from roundel.ops import make_node
from roundel.ops.core.linking import without_fused_tanh
from roundel.ops.nn.attention import Pairing, Rope
from roundel.ops.nn.bcq import BcqFullyConnected, BcqGather, CodedMatrix
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import FullyConnected, WeightsFormat
from roundel.ops.nn.normalization import RmsNorm, real_values
from roundel.passes.engine.build_helpers import floats, int32, transposed, vector
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import FOR_LITERT, Effect, preparation, rule


def _will_be_rewritten(node: Node) -> bool:
    if node.op in (Conv2D.name, DepthwiseConv2D.name):
        return len(node.operands) < len(Conv2D.declared_inputs)
    if node.op == FullyConnected.name and node.options:
        return node.options.fields.get("weights_format") == WeightsFormat.SHUFFLED16x1FLOAT32
    return node.op in (InstanceNorm.name, BcqFullyConnected.name)


@preparation(FOR_LITERT)
def unfused_tanh(model: Model) -> Model:
    """Where one of these operators has a fused TANH, that becomes a node of its own"""
    graphs = list(model.graphs)
    for index, graph in enumerate(graphs):
        parts = (without_fused_tanh(n) if _will_be_rewritten(n) else [n] for n in graph.nodes)
        nodes = tuple(node for part in parts for node in part)
        graphs[index] = graph if nodes == graph.nodes else replace(graph, nodes=nodes)
    return model if tuple(graphs) == model.graphs else replace(model, graphs=tuple(graphs))


def _real(g: Editor, tensor: Tensor) -> Tensor:
    if tensor.dtype is DType.FLOAT32:
        return tensor
    if tensor.value is None:
        return g.add("DEQUANTIZE", tensor, dtype=DType.FLOAT32)
    values = floats(real_values(tensor.value, tensor)).reshape(tensor.value.shape)
    return Tensor.constant(g.fresh_name("real"), values)


def _stored(g: Editor, real: Tensor, output: Tensor) -> Tensor:
    if output.dtype is DType.FLOAT32:
        return real
    return g.add("QUANTIZE", real, dtype=output.dtype, quantization=output.quantization)


def _normalized(g: Editor, x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    mean_square = g.add("MEAN", g.add("SQUARE", x), int32(axes), keep_dims=True)
    return g.add("MUL", x, g.add("RSQRT", g.add("ADD", mean_square, floats(epsilon))))


def _times(g: Editor, x: Tensor, gamma: Tensor) -> Tensor:
    return x if gamma.value is not None and (gamma.value == 1).all() else g.add("MUL", x, gamma)


@rule(
    FOR_LITERT,
    RmsNorm,
    effect=Effect.ROUNDING,
    any_shape=True,
    undoes="fuse_rmsnorm fuse_layer_norm",
)
def rms_norm(op: RmsNorm, g: Editor) -> Tensor:
    """RMS_NORM(x, gamma) = x * RSQRT(MEAN(x * x) + epsilon) * gamma, in floats"""
    y = _normalized(g, _real(g, op.x), (-1,), op.epsilon)
    return _stored(g, _times(g, y, vector(g, _real(g, op.gamma))), op.output)


@rule(FOR_LITERT, InstanceNorm, effect=Effect.ROUNDING, any_shape=True, undoes="fuse_instnorm")
def instance_norm(op: InstanceNorm, g: Editor) -> Tensor:
    """INSTANCE_NORM(x) = (x - MEAN(x)) * RSQRT(variance + epsilon) * gamma + beta, in floats"""
    require(op.x.rank in (3, 4), "the rank is not known")
    x = _real(g, op.x)
    gamma, beta = (vector(g, _real(g, tensor)) for tensor in (op.gamma, op.beta))
    if op.channel_axis == 1:
        gamma, beta = (g.add("EXPAND_DIMS", tensor, int32(1)) for tensor in (gamma, beta))
    deviations = g.add("SUB", x, g.add("MEAN", x, int32(op.pooled_axes), keep_dims=True))
    y = _times(g, _normalized(g, deviations, op.pooled_axes, op.epsilon), gamma)
    y = g.add("ADD", y, beta, fused_activation_function=op.fused_activation_function)
    return _stored(g, y, op.output)


@rule(FOR_LITERT, Rope, effect=Effect.ROUNDING, any_shape=True, undoes="fuse_rope")
def rope(op: Rope, g: Editor) -> Tensor:
    """ROPE(x, sin, cos) = x * cos + (each entry's partner, negated for the first of two) * sin"""
    lengths = [tensor.shape[-1] for tensor in op.node.operands if tensor.rank]
    width = next((length for length in lengths if isinstance(length, int)), None)
    if not width or width % 2:
        decline("the row length is not known")
    x, sines, cosines = (_real(g, tensor) for tensor in op.node.operands)
    entries = np.arange(width)
    partners = np.roll(entries, width // 2) if op.mode is Pairing.GPT_NEOX else entries ^ 1
    if op.mode is Pairing.GPT_NEOX:
        halves = [Tensor(g.fresh_name("half"), DType.FLOAT32, ()) for _ in range(2)]
        axis = Tensor.constant(g.fresh_name("axis"), int32(-1))
        first, second = g.add_node(make_node("SPLIT", [axis, x], *halves, num_splits=2))
        swapped = g.add("CONCATENATION", second, first, axis=-1)
    else:
        swapped = g.add("GATHER", x, int32(partners), axis=-1)
    signs = floats(np.sign(entries - partners))
    signed = g.add("MUL", sines, signs) if sines.value is None else sines.value * signs
    y = g.add("ADD", g.add("MUL", x, cosines), g.add("MUL", swapped, signed))
    return _stored(g, y, op.output)


def _decoded(g: Editor, matrix: CodedMatrix) -> Tensor:
    g.constant(matrix.table, DType.INT32)
    values = matrix.decode(g.constant(matrix.scales), g.constant(matrix.binary, DType.INT32))
    return Tensor.constant(g.fresh_name("decoded"), values)


@rule(FOR_LITERT, BcqFullyConnected, effect=Effect.ROUNDING, any_shape=True)
def coded_product(op: BcqFullyConnected, g: Editor) -> Tensor:
    """BCQ_FULLY_CONNECTED(x) = FC(x.T, the decoded matrix).T"""
    operands = transposed(g, op.x), _decoded(g, op.matrix), op.bias and vector(g, op.bias)
    y = g.add("FULLY_CONNECTED", *operands, fused_activation_function=op.fused_activation_function)
    return transposed(g, y)


@rule(FOR_LITERT, BcqGather, any_shape=True)
def coded_gather(op: BcqGather, g: Editor) -> Tensor:
    """BCQ_GATHER(indices) = GATHER(the decoded matrix, indices)"""
    return g.add("GATHER", _decoded(g, op.matrix), op.indices, axis=op.axis)


@rule(FOR_LITERT, FullyConnected, any_shape=True)
def unshuffled_weights(op: FullyConnected, g: Editor) -> Tensor:
    """Weights in SHUFFLED16x1FLOAT32 are stored row by row again"""
    require(op.weights_format is WeightsFormat.SHUFFLED16x1FLOAT32, "the weights are not shuffled")
    weights = floats(op.plain_weights(g.constant(op.weights)))
    return g.rebuilt(op, op.x, weights, op.bias, weights_format=WeightsFormat.DEFAULT)[0]
