"""Updates and reads an int8 KV cache in place, in the layout that its variable declares.

In the graph that `llm/kv_cache.py` builds, the codes are unpacked, updated and packed again, which
would copy the whole cache for each token. The fused update quantizes only the new rows and stores
them, and attention reads the variables as they are.
"""

from dataclasses import replace
from typing import NamedTuple

from roundel.compiler.patterns.in_place_update import next_assignment
from roundel.compiler.patterns.int8_rows import CODES, match_at, quantized_input
from roundel.compiler.patterns.operator_graph import Alias, FusedOp, OperatorGraph
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import divide_exactly, is_static
from roundel.kernels.attention.int8_rows import CacheLayout, Int8Rows, QuantizeInt8Rows
from roundel.kernels.attention.plan import with_contiguous_rows
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.core.checks import known
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.ops.tensor.slicing import DynamicUpdateSlice, Slice
from roundel.passes.engine.matcher import Const, Match, Op, Pattern, Var


def _any(kind: type[Operator] | str, *operands: Pattern, name: str = "") -> Op:
    """Matches an operator of any type, whose output may have other uses."""
    return Op(kind, *operands, name=name, shared=True, plain_float=False)


_UNPACKED = _any(Reshaping, _any(Transpose, Var("stored"), name="unpack"), name="unpacked")
_DEQUANTIZED = Op(
    "MUL", _any("CAST", _UNPACKED), _any(Reshaping, Var("scales"), name="column"), commutative=True
)
_WHOLE_CACHE = _DEQUANTIZED | Op(Slice, _DEQUANTIZED, Const("begin"))
_UPDATED = Op(DynamicUpdateSlice, _UNPACKED, name="update", plain_float=False)
_PACKED = Op(Transpose, Op(Reshaping, _UPDATED, plain_float=False), name="pack", plain_float=False)
_SCALES_UPDATED = Op(
    Reshaping, Op(DynamicUpdateSlice, Op(Reshaping, Op(ReadVariable, name="read")), name="update")
)


class StoredRows(NamedTuple):
    """The parts of an `Int8Rows`, before they have buffers."""

    codes: Alias
    scales: Alias

    def at(self, context: LoweringContext) -> Int8Rows:
        return Int8Rows(self.codes.at(context), self.scales.at(context))


def _layout(found: Match) -> CacheLayout | None:
    """Returns the layout that a match of `_UNPACKED` undoes, if it is one of the kernel's."""
    stored, shape = found["stored"], found["unpacked"].shape
    if stored.dtype is not DType.INT8 or len(shape) != 4 or shape[0] != 1 or not is_static(shape):
        return None
    order = tuple(found.op("unpack", Transpose).order)
    _, heads, room, depth = found["unpacked"].static_shape
    for are_keys in (True, False):
        layout = CacheLayout(heads, room, depth, are_keys)
        if layout.is_whole and (layout.stored_shape, layout.order) == (stored.shape, order):
            return layout
    return None


def _stored_rows(layout: CacheLayout, codes: Tensor, scales: Tensor, heads: View) -> StoredRows:
    """Returns views of a cache's codes and scales, with the leading axes of `heads`.

    The strides of `heads` count whole heads.
    """

    def by_head(tensor: Tensor, rows: Dim, columns: int) -> Alias:
        strides = (*(stride * rows * columns for stride in heads.strides), columns, 1)
        return Alias(View(tensor, tensor.dtype, (*heads.shape, rows, columns), strides))

    return StoredRows(by_head(codes, *layout.matrix), by_head(scales, 1, layout.room))


def is_dequantized_cache(tensor: Tensor, dataflow: OperatorGraph) -> bool:
    return match_at(_WHOLE_CACHE, tensor, dataflow) is not None


def find_int8_cache(rows: View, dataflow: OperatorGraph, *, are_keys: bool) -> StoredRows | None:
    """Returns the cache of which the view, [*head, key, depth], is the dequantized form."""
    assert isinstance(rows.buffer, Tensor)
    found = match_at(_WHOLE_CACHE, rows.buffer, dataflow)
    layout = None if found is None else _layout(found)
    if found is None or layout is None or layout.are_keys != are_keys:
        return None
    count, depth = rows.shape[-2:]
    strides = [divide_exactly(stride, count * depth) for stride in rows.strides[:-2]]
    if (
        found["column"].shape != (1, layout.heads, layout.room, 1)
        or rows.buffer.shape != (1, layout.heads, count, layout.depth)
        or (depth, *rows.strides[-2:], rows.offset) != (layout.depth, depth, 1, 0)
        or ("begin" in found and known(found["begin"]).any())
    ):
        return None
    heads = rows.restrided(rows.shape[:-2], [stride or 0 for stride in strides])
    return _stored_rows(layout, found["stored"], found["scales"], heads)


class UpdateInt8Cache(FusedOp):
    """Quantizes new keys or values, and stores them in the cache's variables."""

    name = "UPDATE_INT8_CACHE"
    #: The new rows, [1, head, token, depth], and the cache that they join.
    new: Alias
    cache: StoredRows
    are_keys: bool


@lowers(UpdateInt8Cache)
def update_int8_cache(op: UpdateInt8Cache, context: LoweringContext) -> list[Kernel]:
    new, copies = with_contiguous_rows(op.new.at(context))
    position = context.view(op.node.operands[-1]).at(2)
    return [*copies, QuantizeInt8Rows(new, op.cache.at(context), op.are_keys, start=position)]


def fuse_int8_cache_update(assign: Operator, dataflow: OperatorGraph) -> None:
    """Starts from the assignment of the codes, and looks for that of their scales."""
    if not isinstance(assign, AssignVariable):
        return
    found = match_at(_PACKED, assign.value, dataflow)
    if found is None or (layout := _layout(found)) is None:
        return
    update, read = found.op("update", DynamicUpdateSlice), dataflow.producer(found["stored"])
    if not isinstance(read, ReadVariable) or next_assignment(read, dataflow) is not assign:
        return
    new = dataflow.source(update.update).view
    assert isinstance(new.buffer, Tensor)
    codes = match_at(Op("CAST", CODES), new.buffer, dataflow)
    floats = quantized_input(codes)
    if (
        codes is None
        or floats is None
        or not floats.has_rows_of(new, -1)
        or (new.shape[1], new.shape[3]) != (layout.heads, layout.depth)
        or update.start.dtype is not DType.INT32
        or (assign.value.shape, tuple(found.op("pack", Transpose).order))
        != (layout.stored_shape, layout.order)
    ):
        return
    # The rows are transposed either before they are quantized or after.
    is_direct = new == View.dense(update.update)
    source = (
        dataflow.source(floats.x)
        if is_direct
        else Alias(replace(new, buffer=floats.x, dtype=DType.FLOAT32))
    )
    for other in dataflow.consumers(update.start):
        if (of_scales := _scales_update(other, codes["scales"], new, layout, dataflow)) is None:
            continue
        variables = read.variable, of_scales[0].variable
        inputs = *variables, source.tensor, update.start
        fused = UpdateInt8Cache(update, [read, assign, *of_scales], inputs, ())
        fused.new, fused.are_keys = source, layout.are_keys
        heads = new.restrided((1, layout.heads), (0, 1))
        fused.cache = _stored_rows(layout, *variables, heads)
        dataflow.replace(fused.parts, assign, fused)
        return


def _scales_update(
    op: Operator, scales: Tensor, codes: View, layout: CacheLayout, dataflow: OperatorGraph
) -> tuple[ReadVariable, AssignVariable] | None:
    """Returns the read and assignment around an update that stores these codes' scales."""
    column = 1, layout.heads, layout.room, 1
    if not isinstance(op, DynamicUpdateSlice) or op.output.shape != column:
        return None
    new, reshape = dataflow.source(op.update).view, dataflow.sole_consumer(op.output)
    steps = zip(codes.shape[:-1], codes.strides, new.strides, strict=False)
    is_aligned = all(length == 1 or own == other * layout.depth for length, own, other in steps)
    if new.buffer is not scales or not is_aligned or reshape is None:
        return None
    if (found := match_at(_SCALES_UPDATED, reshape.output, dataflow)) is None:
        return None
    read = found.op("read", ReadVariable)
    assign = next_assignment(read, dataflow)
    # The fused update runs a little earlier than this one, which no other use may notice.
    is_first = dataflow.consumers(read.variable)[0] is read
    return (read, assign) if is_first and assign and assign.value is reshape.output else None
