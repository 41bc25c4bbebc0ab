"""Computes float64 and bfloat16 in float32.

A float64 constant stays exact until it meets a value that comes at run time. Where float32 would
give another result, and not just a less precise one, the model is refused.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.values import builder_of
from roundel.ir import DType
from roundel.ir.analysis import live_nodes
from roundel.ops.core.value import Value, where

#: float32 holds every integer up to this one.
_EXACT_INTEGERS = 2**24
_MAX_FOLDED_ELEMENTS = 1 << 20
_FOLDED: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}


def folded_in_float64(op: str, inputs: Sequence[Value | None]) -> Value | None:
    """Returns the result of elementwise arithmetic on float64 constants, if that is the case."""
    arrays = [x.array for x in inputs if x and x.array is not None]
    first = inputs[0] if op in _FOLDED and len(arrays) == len(inputs) else None
    if first is None or first.dtype is not DType.FLOAT64:
        return None
    if prod(np.broadcast_shapes(*(array.shape for array in arrays))) > _MAX_FOLDED_ELEMENTS:
        return None
    return first.coerce(np.asarray(_FOLDED[op](*arrays)))


def narrowed(x: Value) -> Value:
    """Returns a float64 constant in float32, and any other value as it is."""
    if x.dtype is not DType.FLOAT64:
        return x
    return as_double(x.builder.cached(("narrowed", x.tensor), lambda: _narrowed_constant(x)))


def _narrowed_constant(x: Value) -> Value:
    wide = x.array
    assert wide is not None
    # Masks and open bounds are written with the greatest number of their type.
    is_greatest = np.abs(wide) == np.finfo(np.float64).max
    narrow = np.where(is_greatest, np.sign(wide) * np.finfo(np.float32).max, wide)
    with np.errstate(all="ignore"):
        narrow = narrow.astype(np.float32)
    if (np.isinf(narrow) != np.isinf(wide)).any() or (wide.any() and not narrow.any()):
        raise UnsupportedError("with a float64 constant outside the range of float32")
    return x.coerce(narrow)


def as_double(x: Value) -> Value:
    """Notes that a float32 value stands for a float64 one."""
    builder_of(x).narrowed_doubles.add(x.tensor)
    return x


def is_double(x: Value) -> bool:
    return x.dtype is DType.FLOAT64 or x.tensor in builder_of(x).narrowed_doubles


def cast_to(x: Value, dtype: DType) -> Value:
    """Casts to a type that the file declares, which may be one that is computed in float32."""
    if dtype is DType.FLOAT64:
        if x.array is not None or is_double(x):
            return x if x.array is None else x.astype(dtype)
        return as_double(x.apply("CAST", dtype=DType.FLOAT32))
    if dtype is DType.BFLOAT16:
        return _rounded_to_bfloat16(x.astype(DType.FLOAT32))
    if x.dtype is not DType.FLOAT32 or not is_double(x):
        return x.astype(dtype)
    is_small = x.array is not None and (np.abs(x.array) < _EXACT_INTEGERS).all()
    if dtype.numpy.kind in "iu" and dtype.numpy.itemsize > 2 and not is_small:
        raise UnsupportedError(f"from float64 to {dtype}, for which float32 has too few digits")
    # Even in float32 the result is a new tensor, which no longer stands for a float64.
    return x.apply("CAST", dtype=dtype)


def as_declared(output: Value, dtype: DType) -> Value:
    """Casts one of the model's outputs to its declared type.

    Rounding to float32 can leave a logarithm with no correct digit, so a model that asks for one in
    float64 from end to end is refused.
    """
    if dtype is DType.FLOAT64:
        nodes = live_nodes(output.builder.nodes, [output.tensor])
        reads_float64 = any(t.dtype is dtype for node in nodes for t in node.operands)
        if reads_float64 and any(node.op in ("LOG", "LOG_SOFTMAX") for node in nodes):
            raise UnsupportedError(
                "a logarithm between a float64 input and a float64 output is unsupported",
                remedy="if the precision of float32 will do, export the model in that type",
            )
    return output.astype(dtype)


def _rounded_to_bfloat16(x: Value) -> Value:
    """Rounds to the upper 16 bits of a float32, with ties to even."""
    bits = x.apply("BITCAST", dtype=DType.INT32)
    is_odd = bits.apply("RIGHT_SHIFT", 16) % 2
    rounded = (bits + 0x7FFF + is_odd).apply("RIGHT_SHIFT", 16) * (1 << 16)
    return where(x.equal(x), rounded.apply("BITCAST", dtype=DType.FLOAT32), x)
