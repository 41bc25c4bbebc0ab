"""Fuses decomposed rotary position embeddings (RoPE), and simplifies attention masks."""

from roundel.ir import DType, Tensor
from roundel.ir.dims import size_hint
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add, Mul
from roundel.ops.math.logic import LogicalAnd, LogicalNot, Select, SelectV2
from roundel.ops.math.unary import Neg
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.split import Split, SplitV
from roundel.passes.engine.build_helpers import activated
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.matcher import float_producer, match_commutative
from roundel.passes.engine.registry import Effect, Use, rule

#: ONE takes a ROPE of no other rank.
_ROPE_RANK = 4


def _half(g: Editor, tensor: Tensor) -> tuple[Tensor, int]:
    """Returns the tensor whose last axis this one is half of, and where the half starts."""
    op = float_producer(g, tensor, Operator)
    if isinstance(op, Split | SplitV) and len(op.outputs) == 2:
        start = op.outputs.index(tensor) * size_hint(tensor.shape[-1])
    elif isinstance(op, Slice):
        start = int(g.constant(op.begin, None)[-1])
    elif isinstance(op, StridedSlice):
        begin = g.constant(op.begin, None)
        reaches_last = begin.size == op.x.rank if not op.ellipsis_mask else op.ellipsis_mask == 1
        plain = not (op.new_axis_mask or op.shrink_axis_mask) and begin.size > 1
        plain = plain and (g.constant(op.strides, None) == 1).all()
        require(reaches_last and plain, "it does more than cut the last axis")
        start = 0 if op.begin_mask >> (begin.size - 1) & 1 else int(begin[-1])
    else:
        decline("it is not a slice")
    halved = op.x.shape == (*tensor.shape[:-1], tensor.shape[-1] * 2)
    require(halved and isinstance(tensor.shape[-1], int), "it is not half of the last axis")
    return op.x, start + size_hint(op.x.shape[-1]) if start < 0 else start


def _match_rope(g: Editor, op: Add) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the x, sines and cosines of x * cos + rotate_half(x) * sin."""

    def match_rotate_half(rotated: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
        joined = float_producer(g, rotated, Concatenation)
        require(len(joined.values) == 2, "it does not join two halves")
        x, second = _half(g, float_producer(g, joined.values[0], Neg).x)
        in_place = second * 2 == x.shape[-1] and _half(g, joined.values[1]) == (x, 0)
        require(in_place and rotated.shape == x.shape, "the halves are not swapped")
        return x, sines

    def match(cosine_term: Tensor, sine_term: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, sines = match_commutative(float_producer(g, sine_term, Mul), match_rotate_half)
        product = float_producer(g, cosine_term, Mul)
        require(x in (product.a, product.b), "the terms have different inputs")
        return x, sines, product.b if product.a is x else product.a

    x, sines, cosines = match_commutative(op, match)
    require(x.rank == _ROPE_RANK, "ROPE has four axes")
    for table in (sines, cosines):
        dims = zip(reversed(table.shape), reversed(x.shape), strict=False)
        fits = table.shape[-1:] == x.shape[-1:] and all(n in (1, full) for n, full in dims)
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
def rope_for_one_position(op: Add, g: Editor) -> Tensor:
    """x * cos + CONCATENATION(-second half, first half) * sin = ROPE(x), for tables of one row"""
    x, *tables = _match_rope(g, op)
    one_row = all(t.shape == (1, 1, 1, x.shape[-1]) for t in tables)
    require(one_row, "ONE's runtimes would read just the first row of the tables")
    return _rope(g, op, x, *tables)


@rule("fuse_rope", Add, effect=Effect.ROUNDING, in_session=True)
def rope_for_all_positions(op: Add, g: Editor) -> Tensor:
    """Likewise for a row for each position, of which ONE's runtimes would read just the first"""
    return _rope(g, op, *_match_rope(g, op))


@rule("fuse_mask", SelectV2, use=Use.ALWAYS)
def constant_condition(op: SelectV2, g: Editor) -> Tensor:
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
    condition = g.match_producer(op.condition, LogicalNot).x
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
        choice = float_producer(g, offsets, SelectV2, shared=True)
        require(choice.name == SelectV2.name and x.shape == op.output.shape, "it enlarges x")
        require(choice.a.size == choice.b.size == 1, "the choices are not single values")
        mask = match_commutative(
            g.match_producer(choice.condition, LogicalAnd, shared=True), match_mask
        )
        return g.rebuilt(op, x, g.rebuilt(choice, mask, choice.a, choice.b)[0])[0]

    return match_commutative(op, match)
