"""Legalizes operators, ranks and options that a runtime lacks, by equivalent forms that it has."""

from dataclasses import replace
from math import prod

import numpy as np

from roundel.formats.runtimes import MICRO, Runtime
from roundel.formats.runtimes.litert import MOST_DELEGATED_AXES
from roundel.formats.runtimes.micro import MOST_JOINED
from roundel.formats.runtimes.shared import changes_scale, loose_shapes
from roundel.ir import DType, Tensor
from roundel.ir.dims import is_static
from roundel.ops import Operator, make_node
from roundel.ops.core.fused_activation import Activated, Activation
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.math.conversion import needs_rescaling
from roundel.ops.nn.activations import Rectifier
from roundel.ops.tensor.slicing import StridedSlice
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, fits_reshape_constant, require
from roundel.passes.engine.registry import Replacement
from roundel.passes.legalization.registry import legalizes, retyped


def _static_shape(tensor: Tensor) -> tuple[int, ...]:
    require(is_static(tensor.shape), "a shape is dynamic")
    return tensor.static_shape


def _option(op: Operator, name: str) -> int:
    return int(getattr(op, name))


@legalizes("ADD SUB MUL DIV CONCATENATION L2_NORMALIZATION")
def unfused_activation(op: Activated, g: Editor, runtime: Runtime) -> Tensor:
    """The fused activation becomes a node of its own"""
    activation = op.fused_activation_function
    require(activation, "it has none")
    (y,) = retyped(g, op, op.node.inputs, op.outputs, fused_activation_function=Activation.NONE)
    return g.add(activation.name, y)


@legalizes("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
def clamp(op: Rectifier, g: Editor, runtime: Runtime) -> Tensor:
    """A rectifier = MAXIMUM and MINIMUM with its bounds, at the output's scale"""
    y, output, (low, high) = op.x, op.output, op.bounds
    if op.name != "RELU" and op.ends[0] == 0 and (op.is_quantized or y.dtype is DType.FLOAT32):
        y = g.add("RELU", y, quantization=output.quantization)
    else:
        if needs_rescaling(y, output):
            y = g.add("QUANTIZE", y, quantization=output.quantization)
        y = g.add("MAXIMUM", y, _bound(g, low, output))
    if output.dtype is not DType.FLOAT32 and high == output.dtype.limits[1]:
        return y
    return g.add("MINIMUM", y, _bound(g, high, output))


def _bound(g: Editor, value: float, like: Tensor) -> Tensor:
    stored = np.array(value, like.dtype.numpy)
    return Tensor.constant(g.fresh_name("bound"), stored, like.quantization)


@legalizes("TRANSPOSE SUM MEAN REDUCE_MAX REDUCE_MIN PAD PADV2 STRIDED_SLICE", any_shape=False)
def unchanged_scalar(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """Each of these operators on a scalar = that scalar, at the output's scale"""
    x = op.node.operands[0]
    require(x.rank == op.output.rank == 0, "it is no scalar")
    if needs_rescaling(x, op.output):
        return g.add("QUANTIZE", x, quantization=op.output.quantization)
    return g.add("RESHAPE", x, int32([]), quantization=op.output.quantization)


@legalizes("ADD_N DENSIFY", any_shape=False)
def copy(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """The sum of one tensor, or the dense form of a dense one, is that tensor"""
    x, *others = op.node.operands
    require(not others and not x.stored_sparsity, "it is no copy")
    require(not needs_rescaling(x, op.output), "it rescales")
    if x.value is not None and not g.is_output(op.output):
        return Tensor.constant(g.fresh_name("dense"), x.value, op.output.quantization)
    return g.add("RESHAPE", x, int32(with_minus_ones(x.shape)))


@legalizes("RESHAPE EXPAND_DIMS", any_shape=False)
def stated_shape(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A shape that the node leaves to be inferred is written out"""
    x, shape = op.node.operands[0], op.output.shape
    require(
        any(loose_shapes(op)) and fits_reshape_constant(shape), "it states its shape, or cannot"
    )
    require(not changes_scale(op), "it rescales")
    return g.add("RESHAPE", x, int32(with_minus_ones(shape)), quantization=op.output.quantization)


@legalizes("FILL")
def scalar_value(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """FILL's value of one element becomes a scalar"""
    dims, value = op.node.operands
    require(value.rank, "it is a scalar")
    return retyped(g, op, [dims, g.add("RESHAPE", value, int32([]))], op.outputs)[0]


@legalizes("PAD PADV2", any_shape=False)
def pad_by_axes(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A pad of high rank = a pad of rank 3 for each axis that grows"""
    y, paddings, *value = op.node.operands
    require(
        not runtime.takes_rank(op, [y]) and y.rank and not needs_rescaling(y, op.output), "no need"
    )
    shape, edges = list(_static_shape(y)), g.constant(paddings, None).tolist()
    for axis in [axis for axis, pair in enumerate(edges) if any(pair)] or [0]:
        y = g.reshaped(y, (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])))
        y = g.add(op.name, y, int32([[0, 0], edges[axis], [0, 0]]), *value)
        shape[axis] += sum(edges[axis])
    return g.reshaped(y, tuple(shape))


@legalizes("SOFTMAX L2_NORMALIZATION", any_shape=False)
def by_rows(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """An operator along the last of many axes = the same on a matrix"""
    (x,) = op.node.operands
    require(x.rank > MOST_DELEGATED_AXES or not runtime.takes_rank(op, [x]), "it takes the rank")
    *leading, length = _static_shape(x)
    (y,) = retyped(g, op, [g.reshaped(x, (prod(leading), length))], op.outputs)
    return g.reshaped(y, x.shape)


@legalizes("BATCH_MATMUL", any_shape=False)
def one_batch_axis(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A product with many batch axes = the same with those merged"""
    require(not runtime.takes_rank(op, op.node.operands), "it takes the rank")
    batch, operands = _static_shape(op.output)[:-2], []
    for x in op.node.operands:
        *own, rows, columns = _static_shape(x)
        whole = x
        if prod(own) not in (1, prod(batch)):
            whole = g.add("BROADCAST_TO", x, int32([*batch, rows, columns]))
        operands.append(g.reshaped(whole, (prod(whole.static_shape[:-2]), rows, columns)))
    return g.reshaped(retyped(g, op, operands, op.outputs)[0], op.output.shape)


@legalizes("ATAN2", any_shape=False)
def broadcast_operands(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """Each operand is broadcast beforehand"""
    a, b = op.node.operands
    require(a.shape != b.shape, "nothing is broadcast")
    shape = int32(_static_shape(op.output))
    return g.add(op.name, *(g.add("BROADCAST_TO", x, shape) for x in (a, b)))


@legalizes("REVERSE_V2")
def reverse_by_axes(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """Reversing several axes = reversing each in turn"""
    y, axes = op.node.operands
    require(g.constant(axes, None).size > 1, "there is one axis")
    for axis in g.constant(axes, None).reshape(-1):
        y = g.add(op.name, y, int32([axis]), quantization=op.output.quantization)
    return y


@legalizes("EMBEDDING_LOOKUP")
def lookup_as_gather(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """EMBEDDING_LOOKUP(indices, table) = GATHER(table, indices), dequantized if need be"""
    indices, table = op.node.operands
    if table.dtype is op.output.dtype:
        require(not needs_rescaling(table, op.output), "it rescales")
        return g.add("GATHER", table, indices)
    if table.scales.size > 1:
        return g.add("GATHER", g.add("DEQUANTIZE", table, dtype=DType.FLOAT32), indices)
    return g.add("DEQUANTIZE", g.add("GATHER", table, indices), dtype=DType.FLOAT32)


@legalizes("UNPACK")
def unpack_as_gathers(op: Operator, g: Editor, runtime: Runtime) -> list[Tensor]:
    """Each output of an int64 UNPACK = a GATHER at a scalar index"""
    (x,) = op.node.operands
    require(x.dtype is DType.INT64 and runtime is not MICRO, "the type is another")
    return [g.add("GATHER", x, int32(n), axis=_option(op, "axis")) for n in range(len(op.outputs))]


@legalizes("GATHER", any_shape=False)
def gather_as_slice(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """An int16 GATHER at a scalar index, as of a recurrent layer's step = a SLICE and a RESHAPE"""
    x, index = op.node.operands
    require(runtime is MICRO and x.dtype is DType.INT16, "the type is another")
    require(index.shape == () and index.dtype is DType.INT32, "the index is no int32 scalar")
    is_chosen = np.arange(x.rank) == _option(op, "axis") % x.rank
    begin = g.add("MUL", index, int32(is_chosen))
    row = g.add("SLICE", x, begin, int32(np.where(is_chosen, 1, _static_shape(x))))
    return g.reshaped(row, op.output.shape)


@legalizes("PADV2")
def float_pad_value(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """An int32 value that pads floats becomes a float"""
    x, paddings, *values = op.node.operands
    require(values and values[0].dtype is not x.dtype, "the value has the input's type")
    return g.add(op.name, x, paddings, g.add("CAST", values[0], dtype=x.dtype))


@legalizes("SELECT", any_shape=False)
def select_v2(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """SELECT = SELECT_V2, once a condition for each row has the rank of the values"""
    condition, a, b = op.node.operands
    if condition.rank == 1 and a.rank > 1:
        condition = g.reshaped(condition, (*condition.shape, *[1] * (a.rank - 1)))
    return g.add_node(make_node("SELECT_V2", [condition, a, b], replace(op.output)))[0]


@legalizes("REDUCE_ANY")
def not_all_not(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """REDUCE_ANY(x) = not REDUCE_ALL(not x)"""
    require(runtime is MICRO, "it has the operator")
    x, axes = op.node.operands
    keep_dims = bool(_option(op, "keep_dims"))
    return g.add(
        "LOGICAL_NOT", g.add("REDUCE_ALL", g.add("LOGICAL_NOT", x), axes, keep_dims=keep_dims)
    )


@legalizes("TILE", any_shape=False)
def tile_as_broadcasts(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """TILE = along each axis, a broadcast of the blocks that start at that axis"""
    require(runtime is MICRO, "it has the operator")
    y, multiples = op.node.operands
    shape, counts = list(_static_shape(y)), g.constant(multiples, None).tolist()
    require(y.rank and op.output.size and not needs_rescaling(y, op.output), "it is no plain tile")
    for axis in [axis for axis, count in enumerate(counts) if count > 1] or [0]:
        outer, block = prod(shape[:axis]), prod(shape[axis:])
        y = g.add(
            "BROADCAST_TO", g.reshaped(y, (outer, 1, block)), int32([outer, counts[axis], block])
        )
        shape[axis] *= counts[axis]
    return g.reshaped(y, tuple(shape))


@legalizes("CONCATENATION")
def concatenate_in_groups(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A concatenation of many tensors = a concatenation of smaller concatenations"""
    values = op.node.operands
    require(runtime is MICRO and len(values) > MOST_JOINED, "it takes so many")
    groups = [values[n : n + MOST_JOINED] for n in range(0, len(values), MOST_JOINED)]
    parts = [retyped(g, op, group, op.outputs)[0] for group in groups]
    return retyped(g, op, parts, op.outputs)[0]


@legalizes("SPACE_TO_BATCH_ND", any_shape=False)
def pad_beforehand(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """The padding, which tflite-micro would leave unwritten, becomes a PAD"""
    x, blocks, paddings = op.node.operands
    edges = int32(g.constant(paddings, None))
    require(runtime is MICRO and edges.any(), "it pads rightly")
    all_edges = np.pad(edges, [(1, x.rank - 1 - len(edges)), (0, 0)])
    return g.rebuilt(op, g.add("PAD", x, all_edges), blocks, np.zeros_like(edges))[0]


@legalizes("STRIDED_SLICE")
def forward_shrunk_axes(op: Operator, g: Editor, runtime: Runtime) -> Replacement:
    """A shrunk axis with a negative stride = one with a stride of 1, from -1 if begin is masked"""
    assert isinstance(op, StridedSlice)
    require(op.backward_shrunk_axes, "no need")
    strides, begin = g.constant(op.strides, None).copy(), op.begin
    strides[op.backward_shrunk_axes] = 1
    if masked := [entry for entry in op.backward_shrunk_axes if op.begin_mask >> entry & 1]:
        starts = g.constant(op.begin, None).copy()
        starts[masked] = -1
        begin = Tensor.constant("", starts)
    begin_mask = op.begin_mask & ~sum(1 << entry for entry in masked)
    inputs = op.x, begin, op.end, Tensor.constant("", strides)
    return retyped(g, op, inputs, op.outputs, begin_mask=begin_mask)


@legalizes("STRIDED_SLICE", any_shape=False)
def plain_slice(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A slice of high rank, or with an ellipsis or new axes = a slice of rank 3 for each axis"""
    require(runtime is MICRO and op.output.size and op.node.operands[0].rank, "no need")
    y = op.node.operands[0]
    shape = list(_static_shape(y))
    others = [tensor.value for tensor in op.node.operands[1:]]
    require(
        runtime.takes_type(op, y) and all(t.dtype is DType.INT32 for t in op.node.operands[1:]),
        "no help",
    )
    for axis, length in enumerate(shape):
        # Slicing the positions along one axis shows which of them are kept.
        positions = np.arange(length).reshape(-1, *[1] * (len(shape) - 1 - axis))
        sliced = op.evaluate(np.broadcast_to(positions, op.node.operands[0].static_shape), *others)
        kept = list(dict.fromkeys(np.ravel(sliced).tolist()))
        if kept != list(range(length)):
            step = kept[1] - kept[0] if len(kept) > 1 else 1
            end = kept[-1] + np.sign(step)
            y = g.reshaped(y, (prod(shape[:axis]), length, prod(shape[axis + 1 :])))
            bounds = [0, kept[0], 0], [0, max(end, 0), 0], [1, step, 1]
            y = g.add(op.name, y, *map(int32, bounds), end_mask=0b111 if end < 0 else 0b101)
            shape[axis] = len(kept)
    return g.add("RESHAPE", y, int32(op.output.static_shape), quantization=op.output.quantization)
