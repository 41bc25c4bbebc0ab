"""Canonicalizes reshapes, merges chains of them, and moves them past elementwise operators."""

from roundel.ir import Shape, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops import Operator
from roundel.ops.math.elementwise import ActivatedBinary, Broadcasting, Unary
from roundel.ops.math.logic import MinMax
from roundel.ops.math.reduction import Mean
from roundel.ops.nn.activations import Rectifier
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.concat import Pack
from roundel.ops.tensor.reshape import ExpandDims, Reshaping, Squeeze
from roundel.ops.tensor.split import Unpack
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import Replacement, Use, rule
from roundel.passes.engine.reshape_helpers import (
    MAX_BROADCAST_RANK,
    can_copy,
    constant_like,
    copy_if_port,
    is_elementwise,
    is_plain_reshape,
    match_reshape,
    only_moves_data,
    reshaped,
)
from roundel.passes.layout.permutation import TRANSPOSE_PASSES


@rule(f"remove_unnecessary_reshape {TRANSPOSE_PASSES}", Reshaping, use=Use.ALWAYS)
def remove_identity_reshape(op: Reshaping, g: Editor) -> Tensor:
    """RESHAPE(x, the shape of x) = x"""
    require(op.x.shape == op.output.shape and is_plain_reshape(op), "it changes something")
    return op.x


@rule(f"remove_redundant_reshape {TRANSPOSE_PASSES}", Reshaping, use=Use.ALWAYS)
def merge_reshapes(op: Reshaping, g: Editor) -> Tensor:
    """RESHAPE(RESHAPE(x)) = RESHAPE(x), and likewise for SQUEEZE and EXPAND_DIMS"""
    x = match_reshape(g, op.x, shared=True).x
    require(is_plain_reshape(op), "it does more than reshape")
    return copy_if_port(g, op.output, g.reshaped(x, op.output.shape))


def _as_reshape(op: Squeeze | ExpandDims | Pack | Unpack, g: Editor) -> Tensor:
    require(len(op.sources) == len(op.outputs) == 1, "it has more than one piece")
    require(only_moves_data(op), "its scales differ")
    return copy_if_port(g, op.output, g.reshaped(op.sources[0], op.output.shape))


@rule("substitute_squeeze_to_reshape", Squeeze, use=Use.DEFAULT)
def squeeze_to_reshape(op: Squeeze, g: Editor) -> Tensor:
    """SQUEEZE(x) = RESHAPE(x)"""
    return _as_reshape(op, g)


@rule("substitute_expand_dims_to_reshape", ExpandDims, use=Use.DEFAULT)
def expand_dims_to_reshape(op: ExpandDims, g: Editor) -> Tensor:
    """EXPAND_DIMS(x) = RESHAPE(x)"""
    return _as_reshape(op, g)


@rule("substitute_pack_to_reshape", Pack, Unpack, use=Use.ALWAYS)
def pack_to_reshape(op: Pack | Unpack, g: Editor) -> Tensor:
    """PACK(x), and UNPACK(x) into one = RESHAPE(x)"""
    return _as_reshape(op, g)


def _computed_operands(op: Operator) -> list[Tensor]:
    return [tensor for tensor in op.node.operands if tensor.data is None]


def _before_reshaping(op: Operator, g: Editor, shape: Shape) -> Tensor:
    """Rebuilds an elementwise operator in the shape that its inputs had before a RESHAPE."""
    require(is_elementwise(op), "it is not elementwise")
    require(len(shape) <= max(op.output.rank, MAX_BROADCAST_RANK), "it would have too many axes")
    require(
        all(x.shape == op.output.shape for x in _computed_operands(op)), "an input is broadcast"
    )
    inputs = []
    for x in op.node.operands:
        if x.data is None:
            source = match_reshape(g, x).x
            require(source.shape == shape, "the shapes differ")
            inputs.append(source)
            continue
        # A row may span several of the last axes, as a bias for each head of an attention does.
        is_trailing = x.shape == op.output.shape[op.output.rank - x.rank :]
        spans_row = shape[-1:] == (x.size,) and (is_trailing or x.shape[-1:] == shape[-1:])
        is_row = x.size == 1 or spans_row
        require(is_row or x.shape == op.output.shape, "a constant is broadcast along other axes")
        if is_row and x.rank <= len(shape) and x.shape[-1:] in ((), (x.size,)):
            inputs.append(x)
        else:
            require(can_copy(g, x), "a constant is shared or packed")
            wanted = (shape[-1:] if x.size != 1 else ()) if is_row else shape
            inputs.append(constant_like(g, x, g.constant(x, None).reshape(shape_hint(wanted))))
    (result,) = g.rebuilt(op, *inputs)
    require(result.shape == shape, "the shapes differ")
    return result


@rule("remove_unnecessary_reshape", Reshaping, use=Use.ALWAYS)
def remove_reshape_pair(op: Reshaping, g: Editor) -> Tensor:
    """RESHAPE(f(RESHAPE(x)), the shape of x) = f(x), for an elementwise f"""
    function = g.match_producer(op.x, Operator)
    require(is_plain_reshape(op), "it does more than reshape")
    require(_computed_operands(function), "its input is a constant")
    return _before_reshaping(function, g, op.output.shape)


@rule("forward_reshape_to_unaryop", Unary, Broadcasting)
def sink_reshape(op: Operator, g: Editor) -> Tensor:
    """f(RESHAPE(x)) = RESHAPE(f(x)), for an elementwise f"""
    computed = _computed_operands(op)
    require(computed, "its inputs are constants")
    shape = match_reshape(g, computed[0]).x.shape
    return reshaped(g, _before_reshaping(op, g, shape), op.output.shape)


@rule("forward_reshape_to_unaryop", ActivatedBinary, Rectifier, MinMax, use=Use.ALWAYS)
def sink_reshape_after_layer(op: Operator, g: Editor) -> Replacement:
    """f(RESHAPE(layer(x))) = RESHAPE(f(layer(x))), for a scale, shift or clamp that may fuse"""
    computed = _computed_operands(op)
    require(len(computed) == 1, "it does not have just one computed input")
    g.match_producer(match_reshape(g, computed[0]).x, WeightedSum)
    return sink_reshape(op, g)


@rule("forward_reshape_to_unaryop", Mean)
def sink_reshape_past_mean(op: Mean, g: Editor) -> Tensor:
    """MEAN(RESHAPE(x), last axis) = RESHAPE(MEAN(x, last axis)), if the rows stay whole"""
    x = match_reshape(g, op.x).x
    require(op.reduced_axes == (op.x.rank - 1,), "it is not along the last axis")
    require(x.shape[-1:] == op.x.shape[-1:], "the reshape changes the rows")
    return g.reshaped(g.rebuilt(op, x, int32([x.rank - 1]))[0], op.output.shape)
