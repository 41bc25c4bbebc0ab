"""Folds transposes, reshapes and scales into matrix multiplications."""

from itertools import dropwhile

from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add, Mul
from roundel.ops.nn.matmul import BatchMatMul, FullyConnected
from roundel.ops.nn.softmax import Softmax
from roundel.ops.tensor.reshape import Reshape, Transpose
from roundel.passes.engine.affine import require_float, rewritable_constant, scaling
from roundel.passes.engine.build_helpers import activated, int32, vector
from roundel.passes.engine.constant_arithmetic import scaled
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import float_producer, match_commutative
from roundel.passes.engine.registry import Effect, Use, rule

#: The greatest rank of LiteRT's BATCH_MATMUL.
_MAX_RANK = 5
#: The most operators that are followed from attention's softmax back to its product.
_MAX_SCORING_STEPS = 5


def _skip_matrix_transpose(g: Editor, tensor: Tensor) -> tuple[Tensor, bool]:
    """Looks through a TRANSPOSE of the last two axes, and says whether there was one."""
    op, rank = g.producer(tensor), tensor.rank
    if isinstance(op, Transpose) and op.permutation.value is not None and g.has_one_use(tensor):
        swaps = op.permutation.value.tolist() == [*range(rank - 2), rank - 1, rank - 2]
        if swaps and tensor.dtype is DType.FLOAT32:
            return op.x, True
    return tensor, False


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.ALWAYS)
def constant_matrix(op: BatchMatMul, g: Editor) -> Tensor:
    """BATCH_MATMUL(x, w) = FC(x, w.T), for one constant matrix w"""
    require_float(op)
    matrix = g.constant(op.rhs)
    require(not op.adjoint_lhs, "the left side is transposed")
    require(set(matrix.shape[:-2]) <= {1} and matrix.size, "the right side is not one matrix")
    require(matrix.ndim <= op.lhs.rank, "the right side adds axes")
    if op.adjoint_rhs and matrix.ndim == 2:
        return g.add("FULLY_CONNECTED", op.lhs, op.rhs, None, keep_num_dims=True)
    matrix = rewritable_constant(g, op.rhs).reshape(matrix.shape[-2:])
    weights = matrix if op.adjoint_rhs else matrix.T
    return g.add("FULLY_CONNECTED", op.lhs, weights, None, keep_num_dims=True)


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def transposed_right_side(op: BatchMatMul, g: Editor) -> Tensor:
    """BATCH_MATMUL(a, TRANSPOSE(b)) = BATCH_MATMUL(a, b) with its option to transpose"""
    rhs, swapped = _skip_matrix_transpose(g, op.rhs)
    require(swapped, "the right side is not just transposed")
    return g.rebuilt(op, op.lhs, rhs, adjoint_rhs=not op.adjoint_rhs)[0]


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def both_sides_scaled(op: BatchMatMul, g: Editor) -> Tensor:
    """BATCH_MATMUL(a * s, b * t) = BATCH_MATMUL(a * (s * t), b), for single constants"""
    (lhs, s), (rhs, t) = (
        scaling(g, float_producer(g, side, Operator)) for side in (op.lhs, op.rhs)
    )
    require(s.size == t.size == 1, "a scale is not a single constant")
    both = g.add("MUL", lhs, scaled(s, t.reshape(())))
    g.rescaled.append((both, op.lhs, t.item()))
    return g.rebuilt(op, both, rhs)[0]


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_batch(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(BATCH_MATMUL(RESHAPE(a), RESHAPE(b))) = BATCH_MATMUL(a, b), if only batches merge"""
    product = float_producer(g, op.x, BatchMatMul)
    batch = op.output.shape[:-2]
    require(op.output.shape[-2:] == op.x.shape[-2:], "the matrices are reshaped")
    require(op.output.rank <= _MAX_RANK, "there would be too many axes")
    operands = []
    for side in (product.lhs, product.rhs):
        require(side.shape[:-2] == op.x.shape[:-2], "a side is broadcast")
        operands.append(g.reshaped(float_producer(g, side, Reshape).x, (*batch, *side.shape[-2:])))
    return g.rebuilt(product, *operands)[0]


def _in_batch_of(g: Editor, product: BatchMatMul, like: Tensor, lhs: Tensor) -> Tensor:
    """Rebuilds a product with the batch axes of another tensor, which has as many matrices."""
    require(like.rank <= _MAX_RANK, "there would be too many axes")
    require(product.lhs.shape[:-2] == product.rhs.shape[:-2], "a side is broadcast")
    require(product.rhs.dtype is DType.FLOAT32 and product.rhs.data is None, "it has weights")
    sides = (g.reshaped(x, (*like.shape[:-2], *x.shape[-2:])) for x in (lhs, product.rhs))
    return g.rebuilt(product, *sides)[0]


def _scores_in_batch_of(g: Editor, scores: Tensor, like: Tensor, steps: int) -> Tensor:
    """Rebuilds a product, and the reshapes, scales and masks after it, in another batch shape."""
    is_alike = scores.size == like.size and scores.shape[-2:] == like.shape[-2:]
    require(steps and is_alike, "the scores do not come from a product")
    op = float_producer(g, scores, Operator)
    if isinstance(op, BatchMatMul):
        require(scores.rank < like.rank, "the product has those axes already")
        return _in_batch_of(g, op, like, op.lhs)
    if isinstance(op, Reshape):
        return _scores_in_batch_of(g, op.x, like, steps - 1)
    if not isinstance(op, Add | Mul):
        decline("the scores do not come from a product")

    def rebuilt(earlier: Tensor, other: Tensor) -> Tensor:
        varying = tuple(dropwhile(lambda dim: dim == 1, other.shape))
        is_shared = scores.shape[-len(varying) :] == like.shape[-len(varying) :] or not varying
        require(is_shared, "a mask has the merged batch")
        return g.rebuilt(op, _scores_in_batch_of(g, earlier, like, steps - 1), other)[0]

    return match_commutative(op, rebuilt)


@rule("fuse_batch_matmul", Softmax, use=Use.ALWAYS)
def flattened_scores(op: Softmax, g: Editor) -> Tensor:
    """SOFTMAX(RESHAPE(q @ k) + mask) = SOFTMAX(RESHAPE(q) @ RESHAPE(k) + mask)"""
    return g.rebuilt(op, _scores_in_batch_of(g, op.x, op.x, _MAX_SCORING_STEPS))[0]


@rule("fuse_batch_matmul", BatchMatMul, use=Use.ALWAYS)
def flattened_probabilities(op: BatchMatMul, g: Editor) -> Tensor:
    """RESHAPE(SOFTMAX(s)) @ v = RESHAPE(SOFTMAX(s) @ RESHAPE(v)), to fuse attention"""
    probabilities = float_producer(g, float_producer(g, op.lhs, Reshape).x, Softmax).output
    merges = probabilities.rank > op.lhs.rank and probabilities.shape[-2:] == op.lhs.shape[-2:]
    require(merges, "the reshape does more than merge a batch")
    return g.reshaped(_in_batch_of(g, op, probabilities, probabilities), op.output.shape)


@rule("fuse_batch_matmul", Softmax, use=Use.DEFAULT, for_speed=True)
def flattened_softmax(op: Softmax, g: Editor) -> Tensor:
    """SOFTMAX(RESHAPE(x)) = RESHAPE(SOFTMAX(x)), if the reshape only merges a batch of matrices"""
    x = float_producer(g, op.x, Reshape).x
    require(2 < op.x.rank < x.rank <= _MAX_RANK, "the reshape merges no batch")
    require(x.shape[-2:] == op.x.shape[-2:], "the matrices are reshaped")
    return g.reshaped(g.rebuilt(op, x)[0], op.output.shape)


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_swap(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(TRANSPOSE(RESHAPE(x))) = TRANSPOSE(x), if it swaps the last two axes of a batch"""
    merged, swapped = _skip_matrix_transpose(g, op.x)
    require(swapped, "the last two axes are not just swapped")
    x = float_producer(g, merged, Reshape, shared=True).x
    swapped_shape = (*x.shape[:-2], *op.x.shape[-2:])
    fits = x.shape[-2:] == merged.shape[-2:] and op.output.shape == swapped_shape
    require(fits, "the reshapes do more than merge the batch and part it again")
    return g.add("TRANSPOSE", x, int32([*range(x.rank - 2), x.rank - 1, x.rank - 2]))


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_rows(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(FC(RESHAPE(x))) = FC(x) or FC(RESHAPE(x)), if the last one only regroups rows"""
    layer = g.match_producer(op.x, FullyConnected)
    x = float_producer(g, layer.x, Reshape, shared=True).x
    units, depth = layer.weights.shape
    require(op.output.shape[-1:] == (units,), "the reshapes do more than that")
    rows = g.reshaped(x, (*op.output.shape[:-1], depth))
    return g.rebuilt(layer, rows, layer.weights, layer.bias, keep_num_dims=True)[0]


@rule("replace_non_const_fc_with_batch_matmul", FullyConnected, effect=Effect.ROUNDING)
def computed_weights(op: FullyConnected, g: Editor) -> Tensor:
    """FC(x, w, b) = BATCH_MATMUL(x, w.T) + b, for weights that are not a constant"""
    require(op.weights.data is None, "the weights are a constant")
    require(all(t.dtype is DType.FLOAT32 for t in op.node.operands), "it is not float32")
    x = op.x
    if not 2 <= x.rank <= _MAX_RANK or x.shape[-1] != op.weights.shape[1]:
        require(op.output.rank == 2 or x.rank == 1, "it has too many axes")
        x = g.reshaped(x, (op.output.shape[0] if op.output.rank == 2 else 1, op.weights.shape[1]))
    (lhs, left), (rhs, right) = _skip_matrix_transpose(g, x), _skip_matrix_transpose(g, op.weights)
    y = g.add("BATCH_MATMUL", lhs, rhs, adjoint_lhs=left, adjoint_rhs=not right)
    y = g.reshaped(y, op.output.shape)
    if op.bias is None:
        return activated(g, y, op.fused_activation_function)
    bias = vector(g, op.bias)
    return g.add("ADD", y, bias, fused_activation_function=op.fused_activation_function)
