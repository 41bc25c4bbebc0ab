"""Legalizes types and scales that a runtime lacks, by converting to ones that it has and back."""

from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.formats.runtimes import Runtime
from roundel.formats.runtimes.runtime import (
    data_inputs,
    data_outputs,
    is_index_input,
    is_index_output,
)
from roundel.formats.runtimes.shared import changes_scale, relabels_scale
from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.core.checks import has_scale
from roundel.ops.math.conversion import needs_rescaling
from roundel.ops.math.elementwise import Unary
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.tensor.base import DataMovement
from roundel.passes.engine.build_helpers import int32
from roundel.passes.engine.editor import Editor, require
from roundel.passes.legalization.layers import dequantized
from roundel.passes.legalization.registry import legalizes, retyped

_SCATTERS = {"SCATTER_ND", "SPARSE_TO_DENSE", "ONE_HOT"}
_CONVERSIONS = {"CAST", "QUANTIZE", "DEQUANTIZE"}
#: Types that hold every value of the key, in order of preference.
_WIDER = {
    **dict.fromkeys(
        (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), (DType.INT32, DType.FLOAT32)
    ),
    DType.BOOL: (DType.INT8, DType.INT32),
    DType.UINT32: (DType.INT64,),
    DType.FLOAT16: (DType.FLOAT32,),
}


def _cast(g: Editor, tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.value is not None:
        return Tensor.constant(g.fresh_name("cast"), tensor.value.astype(dtype.numpy))
    return g.add("CAST", tensor, dtype=dtype)


def _as_int32(g: Editor, tensor: Tensor) -> Tensor:
    """Casts with saturation, since the end of a slice may be the largest int64."""
    least, greatest = np.array(DType.INT32.limits, np.int64)
    if tensor.value is not None:
        clipped = np.clip(tensor.value.astype(np.int64), least, greatest)
        return Tensor.constant(g.fresh_name("indices"), int32(clipped))
    if tensor.dtype is DType.INT64:
        tensor = g.add("MINIMUM", g.add("MAXIMUM", tensor, np.array(least)), np.array(greatest))
    return g.add("CAST", tensor, dtype=DType.INT32)


@legalizes()
def int32_indices(op: Operator, g: Editor, runtime: Runtime) -> tuple[Tensor, ...]:
    """Indices, axes and sizes become int32"""
    inputs = list(op.node.inputs)
    for number, tensor in enumerate(inputs):
        if tensor and is_index_input(op, number) and not runtime.takes_index(op, tensor.dtype):
            require(runtime.has_every_builtin or tensor.value is not None, "it cannot cast int64")
            inputs[number] = _as_int32(g, tensor)
    require(inputs != list(op.node.inputs), "it takes these indices")
    return retyped(g, op, inputs, op.outputs)


@legalizes("WHERE RANK TOPK_V2")
def cast_positions(op: Operator, g: Editor, runtime: Runtime) -> tuple[Tensor, ...]:
    """Positions are found in a type that the kernel gives, and then cast"""
    *values, positions = op.outputs
    allowed = runtime.output_index_types(op)
    require(allowed and positions.dtype not in allowed, "it gives this type")
    *values, found = retyped(g, op, op.node.inputs, [*values, replace(positions, dtype=allowed[0])])
    return *values, g.add("CAST", found, dtype=positions.dtype)


def _requantized(g: Editor, x: Tensor, like: Tensor) -> Tensor:
    if not needs_rescaling(x, like):
        return x
    y = g.add("QUANTIZE", x, quantization=like.quantization)
    if x.value is None:
        return y
    # A kernel may need a constant here, as PADV2 does for its value.
    producer = g.producer(y)
    assert producer is not None
    return reference.with_value(replace(y), reference.evaluate(producer.node)[0])


@legalizes()
def one_scale(op: Operator, g: Editor, runtime: Runtime) -> list[Tensor]:
    """An operator that would copy stored values keeps one scale, and QUANTIZE changes it"""
    require(changes_scale(op) or relabels_scale(op), "it keeps its scale")
    sources, results = data_inputs(op), data_outputs(op)
    require(op.name not in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR"), "means would be rounded twice")
    if len(sources) > 1:
        converted = {tensor: _requantized(g, tensor, results[0]) for tensor in sources}
        inputs = [tensor and converted.get(tensor, tensor) for tensor in op.node.inputs]
        return list(retyped(g, op, inputs, op.outputs))
    scale = sources[0].quantization
    alike = [replace(t, quantization=scale) if t in results else t for t in op.outputs]
    new_outputs = retyped(g, op, op.node.inputs, alike)
    # A CAST to the same type leaves stored values as they are.
    conversion = "QUANTIZE" if changes_scale(op) else "CAST"
    return [
        g.add(conversion, new, quantization=old.quantization) if old in results else new
        for old, new in zip(op.outputs, new_outputs, strict=True)
    ]


@legalizes(slow=True)
def lookup_table(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """A function of one quantized byte = a GATHER from the table of its 256 results"""
    require(isinstance(op, Unary) and op.is_elementwise and op.name not in _CONVERSIONS, "no table")
    x, output = op.node.operands[0], op.output
    require(len(op.node.operands) == 1 and has_scale(x) and x.dtype.numpy.itemsize == 1, "no table")
    least, greatest = x.dtype.limits
    all_values = Tensor.constant(
        "", np.arange(least, greatest + 1).astype(x.dtype.numpy), x.quantization
    )
    node = replace(
        op.node, inputs=(all_values,), outputs=(replace(output, shape=all_values.shape),)
    )
    table = Tensor.constant(g.fresh_name("table"), reference.evaluate(node)[0], output.quantization)
    positions = g.add("CAST", x, dtype=DType.INT32)
    return g.add("GATHER", table, g.add("ADD", positions, int32(-least)) if least else positions)


def _compute_in(
    g: Editor, op: Operator, dtype: DType, converted: dict[Tensor, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Pairs each output with that of a copy of the node that computes in another type."""
    narrow = data_inputs(op)[0].dtype
    outputs = [
        t
        if is_index_output(op, n) or (t.dtype is not narrow and not has_scale(t))
        else replace(t, dtype=dtype, quantization=None)
        for n, t in enumerate(op.outputs)
    ]
    inputs = [tensor and converted.get(tensor, tensor) for tensor in op.node.inputs]
    return list(zip(op.outputs, retyped(g, op, inputs, outputs), strict=True))


@legalizes(slow=True)
def wider_type(op: Operator, g: Editor, runtime: Runtime) -> list[Tensor]:
    """Plain values, and stored values that are only moved, pass through a wider type"""
    data = data_inputs(op)
    require(data and op.name not in _CONVERSIONS and not runtime.takes_type(op, data[0]), "no need")
    x = data[0]
    only_moves = op.name in _SCATTERS or (isinstance(op, DataMovement) and op.name != "ZEROS_LIKE")
    require(not has_scale(x) or (only_moves and runtime.has_every_builtin), "it needs the scale")
    candidates = _WIDER.get(x.dtype, ())
    if only_moves:
        choices = [t for t in candidates if runtime.takes_type(op, Tensor("", t, ()))]
    else:
        # Other rules legalize arithmetic on int32, which wraps as the narrow types do.
        choices = list(candidates[:1]) if runtime.has_every_builtin else []
    require(choices, "no wider type would do")
    converted = {tensor: _cast(g, tensor, choices[0]) for tensor in data}
    return [
        new
        if new.dtype is old.dtype
        else g.add("CAST", new, dtype=old.dtype, quantization=old.quantization)
        for old, new in _compute_in(g, op, choices[0], converted)
    ]


@legalizes(exact=False)
def through_floats(op: Operator, g: Editor, runtime: Runtime) -> list[Tensor]:
    """A quantized operator = the float one between DEQUANTIZE and QUANTIZE, to within a step

    Layers are left out: their rounding errors would add up, and the model would be mostly float.
    """
    data = data_inputs(op)
    require(data and all(map(has_scale, data)), "it is not quantized")
    is_layer = isinstance(op, WeightedSum) or op.name == "BATCH_MATMUL"
    require(not is_layer and op.name not in _CONVERSIONS, "floats would not be equal")
    is_coarse = op.name == "SQUARED_DIFFERENCE" and data[0].dtype is DType.INT16
    require(not is_coarse, "its integer arithmetic is far from the float result")
    converted = {tensor: dequantized(g, tensor) for tensor in data}
    return [
        new
        if new.dtype is old.dtype
        else g.add("QUANTIZE", new, dtype=old.dtype, quantization=old.quantization)
        for old, new in _compute_in(g, op, DType.FLOAT32, converted)
    ]


@legalizes("QUANTIZE")
def requantize_by_int8(op: Operator, g: Editor, runtime: Runtime) -> Tensor:
    """QUANTIZE to uint8 = QUANTIZE to int8, whose zero point is 128 less, and then a shift"""
    (x,), output = op.node.operands, op.output
    require(output.dtype is DType.UINT8 and x.dtype in (DType.FLOAT32, DType.INT16), "no help")
    assert output.quantization is not None
    require(output.scales.size == 1, "it has several scales")
    signed = replace(output.quantization, zero_points=np.array([output.zero_point - 128]))
    y = g.add("QUANTIZE", x, dtype=DType.INT8, quantization=signed)
    return g.add("QUANTIZE", y, dtype=DType.UINT8, quantization=output.quantization)
