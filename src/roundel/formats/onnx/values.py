"""Answers what the importer knows of a value: its elements, its dimensions and its producer."""

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.onnx.builder import OnnxBuilder
from roundel.ir import Array, Dim, Node
from roundel.ops.core.shape_values import is_shape_like
from roundel.ops.core.value import Value


def builder_of(x: Value) -> OnnxBuilder:
    assert isinstance(x.builder, OnnxBuilder)
    return x.builder


def symbolic_elements(x: Value) -> list[Dim | None]:
    """Returns the elements of a list of dimensions or axes, with None for each unknown one."""
    if static_dim(x.size) and not is_shape_like(x.tensor):
        raise ModelError(f"tensor {x.tensor} should hold a few integers")
    return list(builder_of(x).shape_values.elements(x.tensor).flat)


def constant_array(x: Value, role: str) -> Array:
    """Returns the elements of an input that has to be a constant."""
    if x.array is None:
        raise UnsupportedError(f"with `{role}` given at run time")
    return x.array


def constant_ints(x: Value, role: str) -> list[int]:
    return [int(number) for number in constant_array(x, role).flat]


def producer_of(x: Value) -> Node | None:
    """Returns the composite operator that x is the result of, or else the node that computed it."""
    builder = builder_of(x)
    return builder.composites.get(x.tensor) or builder.producers.get(x.tensor)


def static_dim(dim: Dim) -> int:
    """Refuses a symbolic dimension, since an import cannot wait for its value."""
    if not isinstance(dim, int):
        raise UnsupportedError("with a dynamic dimension where it needs a fixed one")
    return dim
