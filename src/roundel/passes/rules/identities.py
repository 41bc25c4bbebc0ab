"""Removes operators that return their input unchanged, or that may be assumed to."""

from collections.abc import Sequence

from roundel.ir import DType, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import broadcast
from roundel.ops.math.conversion import Cast, Dequantize, FakeQuant, Quantize
from roundel.ops.math.division import Div, FloorMod
from roundel.ops.math.elementwise import ActivatedBinary, Add, Binary, Broadcasting, Mul, Sub
from roundel.ops.math.logic import Pairwise, SelectV2
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.pad import PadBase
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.split import Split, SplitV
from roundel.ops.tensor.tile_reverse import BroadcastTo, Tile
from roundel.passes.engine.build_helpers import is_filled_with
from roundel.passes.engine.editor import Editor, decline, require
from roundel.passes.engine.registry import Effect, Use, rule
from roundel.passes.engine.reshape_helpers import MAX_BROADCAST_RANK, copy_if_port, only_moves_data


def _non_neutral_operand(neutral: int, op: ActivatedBinary, g: Editor) -> Tensor:
    require(not op.is_quantized, "a quantized result is rounded")
    require(op.fused_activation_function is Activation.NONE, "it has an activation")
    pairs = [(op.a, op.b), (op.b, op.a)] if isinstance(op, Add | Mul) else [(op.a, op.b)]
    for x, other in pairs:
        if x.shape == op.output.shape and is_filled_with(other, neutral):
            return copy_if_port(g, op.output, x)
    decline(f"no operand is a {neutral} that leaves the other's shape alone")


@rule("remove_unnecessary_add", Add, Sub, use=Use.ALWAYS)
def remove_add_zero(op: Add | Sub, g: Editor) -> Tensor:
    """x + 0 = x - 0 = x"""
    return _non_neutral_operand(0, op, g)


@rule("remove_unnecessary_mul", Mul, use=Use.ALWAYS)
def remove_mul_one(op: Mul, g: Editor) -> Tensor:
    """x * 1 = x"""
    return _non_neutral_operand(1, op, g)


@rule("remove_unnecessary_div", Div, use=Use.ALWAYS)
def remove_div_one(op: Div, g: Editor) -> Tensor:
    """x / 1 = x"""
    return _non_neutral_operand(1, op, g)


@rule("remove_unnecessary_cast", Cast, use=Use.ALWAYS)
def remove_identity_cast(op: Cast, g: Editor) -> Tensor:
    """CAST(x, the type of x) = x"""
    require(op.x.dtype is op.output.dtype, "it changes the type")
    return copy_if_port(g, op.output, op.x)


def _as_identity(op: DataMovement, g: Editor) -> Tensor:
    """Replaces an operator that keeps element order, and never both adds and drops elements."""
    x = op.sources[0]
    require(x.size == op.output.size != 0 and len(op.outputs) == 1, "it adds or drops elements")
    require(only_moves_data(op), "its scales differ")
    return copy_if_port(g, op.output, g.reshaped(x, op.output.shape))


@rule("remove_unnecessary_slice", Slice, use=Use.ALWAYS)
def remove_full_slice(op: Slice, g: Editor) -> Tensor:
    """SLICE(x, from 0 to the end) = x"""
    require(is_filled_with(op.begin, 0), "it may not start at 0")
    return _as_identity(op, g)


@rule(
    "remove_unnecessary_strided_slice substitute_strided_slice_to_reshape",
    StridedSlice,
    use=Use.ALWAYS,
)
def remove_full_strided_slice(op: StridedSlice, g: Editor) -> Tensor:
    """STRIDED_SLICE(x, every element in order) = x, or RESHAPE(x) if it drops or adds axes"""
    g.constant(op.begin, None)
    require(is_filled_with(op.strides, 1), "a stride is not 1")
    return _as_identity(op, g)


@rule("remove_unnecessary_split", Split, SplitV, use=Use.ALWAYS)
def remove_single_split(op: Split | SplitV, g: Editor) -> Tensor:
    """SPLIT(x, into one) = x"""
    return _as_identity(op, g)


@rule("remove_unnecessary_copy", PadBase, Tile, BroadcastTo, Concatenation, use=Use.ALWAYS)
def remove_identity_copy(op: PadBase | Tile | BroadcastTo | Concatenation, g: Editor) -> Tensor:
    """A PAD, TILE, BROADCAST_TO or CONCATENATION that adds no element to x = x"""
    require(not isinstance(op, Concatenation) or not op.is_activated, "it has an activation")
    return _as_identity(op, g)


@rule("remove_unnecessary_copy", Binary, Pairwise, SelectV2, use=Use.ALWAYS)
def remove_explicit_broadcast(op: Broadcasting, g: Editor) -> Sequence[Tensor]:
    """f(BROADCAST_TO(x), y) = f(x, y), if f broadcasts to the same shape by itself"""
    inputs = op.node.operands
    for number, tensor in enumerate(inputs):
        producer = g.producer(tensor)
        if not isinstance(producer, BroadcastTo) or not only_moves_data(producer):
            continue
        require(op.broadcasts_in_litert, f"{op.name} does not broadcast in LiteRT")
        require(op.output.rank <= MAX_BROADCAST_RANK, "it has too many axes to broadcast")
        require(_is_plainly_broadcast(producer.x, tensor), "a dimension is dynamic")
        before, after = inputs[:number], inputs[number + 1 :]
        shapes = (broadcast(producer.x.shape, other.shape) for other in (*before, *after))
        if op.output.shape in map(tuple, shapes):
            return g.rebuilt(op, *before, producer.x, *after)
    decline("no input is broadcast needlessly")


def _is_plainly_broadcast(x: Tensor, result: Tensor) -> bool:
    return all(a in (1, b) for a, b in zip(x.shape[::-1], result.shape[::-1], strict=False))


@rule("remove_fakequant", FakeQuant, effect=Effect.RESULTS)
def remove_fake_quant(op: FakeQuant, g: Editor) -> Tensor:
    """FAKE_QUANT(x) becomes x"""
    return copy_if_port(g, op.output, op.x)


def _before_quantizing(op: Dequantize, g: Editor) -> Tensor:
    x = g.match_producer(op.x, Quantize, shared=True).x
    require(x.dtype is DType.FLOAT32, "what was quantized is not float32")
    return x


@rule("remove_quantdequant", Dequantize, effect=Effect.RESULTS)
def remove_quantize_dequantize(op: Dequantize, g: Editor) -> Tensor:
    """DEQUANTIZE(QUANTIZE(x)) becomes x"""
    return copy_if_port(g, op.output, _before_quantizing(op, g))


@rule("remove_redundant_quantize", Quantize, effect=Effect.RESULTS)
def merge_quantizes(op: Quantize, g: Editor) -> Sequence[Tensor]:
    """QUANTIZE(QUANTIZE(x)) becomes QUANTIZE(x), with the last one's scale"""
    return g.rebuilt(op, g.match_producer(op.x, Quantize, shared=True).x)


@rule("remove_qdq_for_mpo", Dequantize, effect=Effect.RESULTS)
def merge_qdq_pairs(op: Dequantize, g: Editor) -> Sequence[Tensor]:
    """Of two pairs of QUANTIZE and DEQUANTIZE in a row, only the second stays."""
    second = g.match_producer(op.x, Quantize, shared=True)
    x = _before_quantizing(g.match_producer(second.x, Dequantize, shared=True), g)
    return g.rebuilt(op, *g.rebuilt(second, x))


@rule("remove_gather_guard", Gather, effect=Effect.RESULTS)
def remove_gather_guard(op: Gather, g: Editor) -> Sequence[Tensor]:
    """GATHER(x, FLOOR_MOD(i + n, n)) becomes GATHER(x, i), where n is the size of that axis"""
    length = op.params.shape[op.indexed_axes.start]
    require(isinstance(length, int), "the dimension is dynamic")
    remainder = g.match_producer(op.indices, FloorMod, shared=True)
    total = g.match_producer(remainder.a, Add, shared=True)
    require(total.fused_activation_function is Activation.NONE, "the sum has an activation")
    for i, n in ((total.a, total.b), (total.b, total.a)):
        if (
            is_filled_with(n, length)
            and is_filled_with(remainder.b, length)
            and i.shape == op.indices.shape
        ):
            return g.rebuilt(op, op.params, i)
    decline("the constants are not the size of the axis")
