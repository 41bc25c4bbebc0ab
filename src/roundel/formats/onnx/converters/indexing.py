"""Converts gathers. Negative indices count from the end."""

from roundel.formats.onnx.arrays import concat, wrap_negative
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.formats.onnx.values import static_dim
from roundel.ir import DType
from roundel.ops.core.checks import expect_rank
from roundel.ops.core.value import Value
from roundel.ops.tensor.scatter_into import element_coordinates, iota


def _tuples(x: Value, indices: Value, first_axis: int) -> Value:
    dims = x.shape[first_axis : first_axis + static_dim(indices.shape[-1])]
    return wrap_negative(indices, x.builder.shape_value(dims))


@converts("Gather", widening={})
def gather(node: OnnxNode, x: Value, indices: Value) -> Value:
    axis = x.resolve_axis(node["axis"])
    return x.take(wrap_negative(indices, node.builder.dim_value(x.shape[axis])), axis)


@converts("GatherElements", widening={})
def gather_elements(node: OnnxNode, x: Value, indices: Value) -> Value:
    expect_rank(indices.tensor, x.rank)
    axis = x.resolve_axis(node["axis"])
    given = wrap_negative(indices, node.builder.dim_value(x.shape[axis]))
    return x.apply("GATHER_ND", element_coordinates(given, axis))


@converts("GatherND", widening={})
def gather_nd(node: OnnxNode, x: Value, indices: Value) -> Value:
    shared = node.get("batch_dims", 0)
    batches = [iota(indices, indices.shape[:-1], axis) for axis in range(shared)]
    return x.apply("GATHER_ND", concat([*batches, _tuples(x, indices, shared)], -1))


@converts("NonZero")
def non_zero(node: OnnxNode, x: Value) -> Value:
    # PyTorch repeats it for each tensor that a mask indexes. Sharing it gives those one length.
    found = node.builder.cached(
        ("WHERE", x.tensor), lambda: x.astype(DType.BOOL).apply("WHERE", dtype=DType.INT64)
    )
    return found.transpose([1, 0])


@converts("Compress", widening={})
def compress(node: OnnxNode, x: Value, condition: Value) -> Value:
    chosen = condition.apply("WHERE", dtype=DType.INT64).squeeze(1)
    if "axis" in node.attributes:
        return x.take(chosen, node["axis"])
    return x.reshape([x.size]).take(chosen)
