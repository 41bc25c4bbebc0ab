"""Matrix products, and what surrounds them in attention."""

from roundel.ir import DType, Tensor
from roundel.ir.dims import example
from roundel.ops import Operator
from roundel.ops.elementwise import Add, Mul
from roundel.ops.joining import Concatenation, Split, SplitV
from roundel.ops.logic import LogicalAnd, LogicalNot, Select, SelectV2
from roundel.ops.matmul import BatchMatMul, FullyConnected
from roundel.ops.movement import Reshape, Transpose
from roundel.ops.slicing import Slice, StridedSlice
from roundel.ops.unary import Neg
from roundel.passes.coefficients import scaled
from roundel.passes.editor import Editor, decline, require
from roundel.passes.making import activated, int32, vector
from roundel.passes.matching import either_way, inner, own_constant, require_float, scaling
from roundel.passes.registry import Effect, Use, rule

#: LiteRT's BATCH_MATMUL has no more axes.
_MOST_AXES = 5
#: ONE takes a ROPE of no other rank.
_ROPE_RANK = 4


def _unswapped(g: Editor, tensor: Tensor) -> tuple[Tensor, bool]:
    """Looks through a TRANSPOSE of the last two axes, and says whether there was one."""
    op, rank = g.producer(tensor), tensor.rank
    if isinstance(op, Transpose) and op.permutation.value is not None and g.is_private(tensor):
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
    matrix = own_constant(g, op.rhs).reshape(matrix.shape[-2:])
    weights = matrix if op.adjoint_rhs else matrix.T
    return g.add("FULLY_CONNECTED", op.lhs, weights, None, keep_num_dims=True)


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def transposed_right_side(op: BatchMatMul, g: Editor) -> Tensor:
    """BATCH_MATMUL(a, TRANSPOSE(b)) = BATCH_MATMUL(a, b) with its option to transpose"""
    rhs, swapped = _unswapped(g, op.rhs)
    require(swapped, "the right side is not just transposed")
    return g.rebuilt(op, op.lhs, rhs, adjoint_rhs=not op.adjoint_rhs)[0]


@rule("fuse_batch_matmul", BatchMatMul, effect=Effect.ROUNDING, use=Use.DEFAULT)
def both_sides_scaled(op: BatchMatMul, g: Editor) -> Tensor:
    """BATCH_MATMUL(a * s, b * t) = BATCH_MATMUL(a * (s * t), b), for single constants"""
    (lhs, s), (rhs, t) = (scaling(g, inner(g, side, Operator)) for side in (op.lhs, op.rhs))
    require(s.size == t.size == 1, "a scale is not a single constant")
    return g.rebuilt(op, g.add("MUL", lhs, scaled(s, t.reshape(()))), rhs)[0]


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_batch(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(BATCH_MATMUL(RESHAPE(a), RESHAPE(b))) = BATCH_MATMUL(a, b), if only batches merge"""
    product = inner(g, op.x, BatchMatMul)
    batch = op.output.shape[:-2]
    require(op.output.shape[-2:] == op.x.shape[-2:], "the matrices are reshaped")
    require(op.output.rank <= _MOST_AXES, "there would be too many axes")
    operands = []
    for side in (product.lhs, product.rhs):
        require(side.shape[:-2] == op.x.shape[:-2], "a side is broadcast")
        operands.append(g.reshaped(inner(g, side, Reshape).x, (*batch, *side.shape[-2:])))
    return g.rebuilt(product, *operands)[0]


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_swap(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(TRANSPOSE(RESHAPE(x))) = TRANSPOSE(x), if it swaps the last two axes of a batch"""
    merged, swapped = _unswapped(g, op.x)
    require(swapped, "the last two axes are not just swapped")
    x = inner(g, merged, Reshape, private=False).x
    fits = x.shape[-2:] == merged.shape[-2:] and op.output.shape == (
        *x.shape[:-2],
        *op.x.shape[-2:],
    )
    require(fits, "the reshapes do more than merge the batch and part it again")
    return g.add("TRANSPOSE", x, int32([*range(x.rank - 2), x.rank - 1, x.rank - 2]))


@rule("fuse_batch_matmul", Reshape, use=Use.DEFAULT)
def flattened_rows(op: Reshape, g: Editor) -> Tensor:
    """RESHAPE(FC(RESHAPE(x))) = FC(x), if the reshapes only merge rows and part them again"""
    layer = g.made_by(op.x, FullyConnected)
    x = inner(g, layer.x, Reshape, private=False).x
    fits = x.shape[-1:] == layer.weights.shape[1:] and x.shape[:-1] == op.output.shape[:-1]
    require(fits and x.rank == op.output.rank, "the reshapes do more than that")
    return g.rebuilt(layer, x, layer.weights, layer.bias, keep_num_dims=True)[0]


@rule("replace_non_const_fc_with_batch_matmul", FullyConnected, effect=Effect.ROUNDING)
def computed_weights(op: FullyConnected, g: Editor) -> Tensor:
    """FC(x, w, b) = BATCH_MATMUL(x, w.T) + b, for weights that are not a constant"""
    require(op.weights.data is None, "the weights are a constant")
    require(all(t.dtype is DType.FLOAT32 for t in op.node.operands), "it is not float32")
    x = op.x
    if not 2 <= x.rank <= _MOST_AXES or x.shape[-1] != op.weights.shape[1]:
        require(op.output.rank == 2 or x.rank == 1, "it has too many axes")
        x = g.reshaped(x, (op.output.shape[0] if op.output.rank == 2 else 1, op.weights.shape[1]))
    (lhs, left), (rhs, right) = _unswapped(g, x), _unswapped(g, op.weights)
    y = g.add("BATCH_MATMUL", lhs, rhs, adjoint_lhs=left, adjoint_rhs=not right)
    y = g.reshaped(y, op.output.shape)
    if op.bias is None:
        return activated(g, y, op.fused_activation_function)
    bias = vector(g, op.bias)
    return g.add("ADD", y, bias, fused_activation_function=op.fused_activation_function)


def _half(g: Editor, tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor that this is half the last axis of, and where it starts."""
    op = inner(g, tensor, Operator)
    if isinstance(op, Split | SplitV) and len(op.outputs) == 2:
        start = op.outputs.index(tensor) * example(tensor.shape[-1])
    elif isinstance(op, Slice):
        start = int(g.constant(op.begin, None)[-1])
    elif isinstance(op, StridedSlice):
        begin = g.constant(op.begin, None)
        reaches_last = begin.size == op.x.rank if not op.ellipsis_mask else op.ellipsis_mask == 1
        plain = not (op.new_axis_mask or op.shrink_axis_mask) and begin.size > 1
        require(reaches_last and plain and (g.constant(op.strides, None) == 1).all(), "it is odd")
        start = 0 if op.begin_mask >> (begin.size - 1) & 1 else int(begin[-1])
    else:
        decline("it is not a slice")
    halved = op.x.shape == (*tensor.shape[:-1], tensor.shape[-1] * 2)
    require(halved and isinstance(tensor.shape[-1], int), "it is not half of the last axis")
    return op.x, start + example(op.x.shape[-1]) * (start < 0)


def _rotation(g: Editor, op: Add) -> tuple[Tensor, Tensor, Tensor]:
    """The x, sines and cosines."""

    def match_turn(turned: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
        joined = inner(g, turned, Concatenation)
        require(len(joined.values) == 2, "it does not join two halves")
        x, second = _half(g, inner(g, joined.values[0], Neg).x)
        in_place = second * 2 == x.shape[-1] and _half(g, joined.values[1]) == (x, 0)
        require(in_place and turned.shape == x.shape, "the halves are not swapped")
        return x, sines

    def match(along: Tensor, across: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, sines = either_way(inner(g, across, Mul), match_turn)
        straight = inner(g, along, Mul)
        require(x in (straight.a, straight.b), "the terms have different inputs")
        return x, sines, straight.b if straight.a is x else straight.a

    x, sines, cosines = either_way(op, match)
    require(x.rank == _ROPE_RANK, "ROPE has four axes")
    for table in (sines, cosines):
        lengths = zip(reversed(table.shape), reversed(x.shape), strict=False)
        fits = table.shape[-1:] == x.shape[-1:] and all(n in (1, full) for n, full in lengths)
        require(fits and table.rank <= x.rank, "a table does not broadcast to the input")
    return x, sines, cosines


def _rope(g: Editor, op: Add, x: Tensor, *tables: Tensor) -> Tensor:
    padded = [
        table
        if table.rank == x.rank or table.value is None
        else table.value.reshape((1,) * (x.rank - table.rank) + table.value.shape)
        for table in tables
    ]
    return activated(g, g.add("ROPE", x, *padded), op.fused_activation_function)


@rule("fuse_rope", Add, effect=Effect.ROUNDING, use=Use.DEFAULT)
def rotation_of_one_position(op: Add, g: Editor) -> Tensor:
    """x * cos + CONCATENATION(-second half, first half) * sin = ROPE(x), for tables of one row"""
    x, *tables = _rotation(g, op)
    one_row = all(t.shape == (1, 1, 1, x.shape[-1]) for t in tables)
    require(one_row, "ONE's runtimes would read just the first row of the tables")
    return _rope(g, op, x, *tables)


@rule("fuse_rope", Add, effect=Effect.ROUNDING, in_session=True)
def rotation(op: Add, g: Editor) -> Tensor:
    """The same for a row for each position, of which ONE's runtimes would read just the first"""
    return _rope(g, op, *_rotation(g, op))


@rule("fuse_mask", SelectV2, use=Use.ALWAYS)
def settled_choice(op: SelectV2, g: Editor) -> Tensor:
    """SELECT(c, a, b) = a where the constant c is all true, and b where it is all false"""
    condition = g.constant(op.condition, DType.BOOL)
    require(condition.all() or not condition.any(), "the condition is mixed")
    chosen = op.a if condition.all() else op.b
    require(chosen.shape == op.output.shape, "the choice is broadcast")
    require(not chosen.is_quantized, "it is quantized")
    return chosen


@rule("fuse_mask", SelectV2, use=Use.DEFAULT)
def negated_condition(op: SelectV2, g: Editor) -> Tensor:
    """SELECT(NOT c, a, b) = SELECT(c, b, a)"""
    condition = g.made_by(op.condition, LogicalNot).x
    is_symmetric = not isinstance(op, Select) or op.a.rank == op.b.rank
    require(is_symmetric, "the rank of the first choice decides which axis the condition is for")
    return g.rebuilt(op, condition, op.b, op.a)[0]


@rule("fuse_mask", Add, use=Use.DEFAULT)
def mask_joined_with_true(op: Add, g: Editor) -> Tensor:
    """x + SELECT_V2(true AND mask, a, b) = x + SELECT_V2(mask, a, b), if the sum broadcasts it"""

    def match_mask(mask: Tensor, ones: Tensor) -> Tensor:
        require(g.constant(ones, DType.BOOL).all(), "the constant is not all true")
        return mask

    def match(x: Tensor, offsets: Tensor) -> Tensor:
        choice = inner(g, offsets, SelectV2, private=False)
        require(choice.name == SelectV2.name and x.shape == op.output.shape, "it enlarges x")
        require(choice.a.size == choice.b.size == 1, "the choices are not single values")
        mask = either_way(g.made_by(choice.condition, LogicalAnd, private=False), match_mask)
        return g.rebuilt(op, x, g.rebuilt(choice, mask, choice.a, choice.b)[0])[0]

    return either_way(op, match)
