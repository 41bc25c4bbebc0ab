"""Decomposes the operators that only Circle has into those that LiteRT has.

GRU and ATTENTION, which need state and subgraphs, are decomposed in `recurrent`.
"""

from dataclasses import replace

from roundel.errors import UnsupportedError
from roundel.ir import Dim, DType, Model, Node, Symbol, Tensor
from roundel.ops import Operator
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.linking import without_fused_tanh
from roundel.ops.nn.attention import Rope
from roundel.ops.nn.bcq import BcqFullyConnected, BcqGather, BcqMatrix
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.integer_products import ConvInteger, IntegerProduct, MatMulInteger
from roundel.ops.nn.matmul import FullyConnected, WeightsFormat
from roundel.ops.nn.normalization import RmsNorm, real_values
from roundel.ops.signal.dft import Dft
from roundel.ops.tensor.scatter_into import ScatterElements, ScatterSlices
from roundel.ops.vision.interpolate import Interpolate
from roundel.ops.vision.overlap_add import OverlapAdd
from roundel.passes.engine.build_helpers import floats, transposed, vector
from roundel.passes.engine.decompose import with_nodes_replaced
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
    return with_nodes_replaced(
        model, lambda node: without_fused_tanh(node) if _will_be_rewritten(node) else [node]
    )


def _dequantized(g: Editor, tensor: Tensor) -> Tensor:
    if tensor.dtype is DType.FLOAT32:
        return tensor
    if tensor.value is None:
        return g.add("DEQUANTIZE", tensor, dtype=DType.FLOAT32)
    values = floats(real_values(tensor.value, tensor)).reshape(tensor.value.shape)
    return Tensor.constant(g.fresh_name("real"), values)


def _decompose_in_floats(op: Operator, g: Editor) -> Tensor:
    """Applies `Operator.decompose`, between DEQUANTIZE and QUANTIZE if the node is quantized."""
    inputs = [g.builder.value(_dequantized(g, tensor)) for tensor in op.node.operands]
    try:
        (result,) = op.decompose(*inputs)
    except UnsupportedError as error:
        decline(f"it cannot be decomposed {error.problem}")
    output = op.output
    if output.dtype is DType.FLOAT32:
        return result.tensor
    return g.add("QUANTIZE", result.tensor, dtype=output.dtype, quantization=output.quantization)


@rule(
    FOR_LITERT,
    RmsNorm,
    effect=Effect.ROUNDING,
    any_shape=True,
    undoes="fuse_rmsnorm fuse_layer_norm",
)
def rms_norm(op: RmsNorm, g: Editor) -> Tensor:
    """RMS_NORM(x, gamma) = x * RSQRT(MEAN(x * x) + epsilon) * gamma, in floats"""
    return _decompose_in_floats(op, g)


@rule(FOR_LITERT, InstanceNorm, effect=Effect.ROUNDING, any_shape=True, undoes="fuse_instnorm")
def instance_norm(op: InstanceNorm, g: Editor) -> Tensor:
    """INSTANCE_NORM(x) = (x - MEAN(x)) * RSQRT(variance + epsilon) * gamma + beta, in floats"""
    require(op.x.rank in (3, 4), "the rank is not known")
    return _decompose_in_floats(op, g)


@rule(FOR_LITERT, Rope, effect=Effect.ROUNDING, any_shape=True, undoes="fuse_rope")
def rope(op: Rope, g: Editor) -> Tensor:
    """ROPE(x, sin, cos) = x * cos + (each entry's partner, negated for the first of two) * sin"""
    return _decompose_in_floats(op, g)


@rule(FOR_LITERT, Dft, effect=Effect.ROUNDING, any_shape=True)
def fourier_transform(op: Dft, g: Editor) -> Tensor:
    """A DFT of a fixed length = FC(x, the DFT matrix)"""
    require(op.x.rank == 3 and op.x.shape[2] in (1, 2), "its shape is not known")
    return _decompose_in_floats(op, g)


@rule(FOR_LITERT, MatMulInteger, ConvInteger, any_shape=True)
def integer_product(op: IntegerProduct, g: Editor) -> Tensor:
    """An integer product = the sum of float ones that are short enough to be exact"""
    inputs = [g.builder.value(tensor).astype(DType.FLOAT32) for tensor in op.node.operands]
    try:
        return op.in_floats(*inputs).tensor
    except UnsupportedError as error:
        decline(f"it cannot be decomposed {error.problem}")


@rule(FOR_LITERT, Interpolate, OverlapAdd, ScatterSlices, ScatterElements, any_shape=True)
def indexed_update(op: Operator, g: Editor) -> Tensor:
    """An interpolation = a sum of GATHERs; an overlap-add or a scatter = SCATTER_ND and a sum"""
    # The nodes are built on stand-ins whose every size can be read, even if it depends on data.
    symbols: dict[Dim, Dim] = {}

    def plain(dim: Dim) -> Dim:
        fresh = Symbol(g.fresh_name("dim")).dim
        return dim if isinstance(dim, int) else symbols.setdefault(dim, fresh)

    stand_ins = [
        t if t.is_constant else replace(t, shape=tuple(map(plain, t.shape)))
        for t in op.node.operands
    ]
    builder = GraphBuilder(g.fresh_name("decomposed"), require_shapes=True)
    try:
        bound = type(op)(replace(op.node, inputs=tuple(stand_ins)))
        (result,) = bound.decompose(*map(builder.value, stand_ins))
    except UnsupportedError as error:
        decline(f"it cannot be decomposed {error.problem}")
    real = dict(zip(stand_ins, op.node.operands, strict=True))
    for node in builder.nodes:
        real.update(zip(node.outputs, g.add_node(node.rewired(real)), strict=True))
    return real[result.tensor]


def _decoded(g: Editor, matrix: BcqMatrix) -> Tensor:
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
