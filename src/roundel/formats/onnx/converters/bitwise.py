"""Converts the bitwise operators, BitShift and BitCast, and computes uint64 in int64."""

import numpy as np

from roundel.errors import UnsupportedError
from roundel.formats.onnx.document import declared_dtype
from roundel.formats.onnx.float_types import is_double
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import DType
from roundel.ir.dtypes import INTERFACE_TYPES
from roundel.ops.core.value import Value, where
from roundel.ops.math.bitwise import AND_CODE, LEFT_SHIFT_CODE, OR_CODE

_CONNECTIVES = {"BitwiseAnd": AND_CODE, "BitwiseOr": OR_CODE, "BitwiseXor": "BITWISE_XOR"}
_SIGN_BIT = -(2**63)


@converts(*_CONNECTIVES, widening={})
def connective(node: OnnxNode, a: Value, b: Value) -> Value:
    return a.apply(_CONNECTIVES[node.op], b)


@converts("BitwiseNot", widening={})
def invert(node: OnnxNode, x: Value) -> Value:
    return x.apply("BITWISE_XOR", np.array(-1).astype(x.dtype.numpy))


@converts("BitShift", widening={})
def shift(node: OnnxNode, x: Value, amount: Value) -> Value:
    """The operators clamp an amount that is out of range, but in ONNX it shifts every bit out."""
    is_right = node.choice("direction", "RIGHT", "LEFT") == "RIGHT"
    shifted = x.apply("RIGHT_SHIFT" if is_right else LEFT_SHIFT_CODE, amount)
    bits = x.dtype.numpy.itemsize * 8
    signed = amount.astype(DType.INT64 if bits == 64 else DType.INT32)
    is_in_range = (signed > -1) & (signed < bits)
    if is_in_range.array is not None and is_in_range.array.all():
        return shifted
    keeps_sign = is_right and x.dtype.numpy.kind == "i"
    return where(is_in_range, shifted, x.apply("RIGHT_SHIFT", bits - 1) if keeps_sign else 0)


@converts("BitCast", widening={})
def bitcast(node: OnnxNode, x: Value) -> Value:
    dtype = declared_dtype(node["to"])
    if dtype in INTERFACE_TYPES or is_double(x):
        raise UnsupportedError("of a type that is computed in float32")
    if DType.BOOL in (x.dtype, dtype) and x.dtype.numpy.itemsize == dtype.numpy.itemsize:
        return x.astype(dtype)
    return x.apply("BITCAST", dtype=dtype)


def with_signed_order(x: Value) -> Value:
    """Maps uint64 to int64 values in the same order. Other types stay as they are."""
    return x.astype(DType.INT64) + _SIGN_BIT if x.dtype is DType.UINT64 else x


def from_signed_order(x: Value, dtype: DType) -> Value:
    """Undoes `with_signed_order` for a value that had the type `dtype`."""
    return (x + _SIGN_BIT if dtype is DType.UINT64 else x).astype(dtype)


def divide_unsigned(a: Value, b: Value) -> tuple[Value, Value]:
    """Returns the quotient and the remainder of uint64 values, by a signed division.

    Half of the dividend fits int64, and twice its quotient is at most 1 short.
    """
    dividend, divisor = a.astype(DType.INT64), b.astype(DType.INT64)
    half = a.apply("RIGHT_SHIFT", 1).astype(DType.INT64)
    estimate = where(divisor < 0, 0, half / divisor * 2)
    is_exact = dividend - estimate * divisor + _SIGN_BIT < divisor + _SIGN_BIT
    quotient = where(is_exact, estimate, estimate + 1)
    return quotient.astype(DType.UINT64), (dividend - quotient * divisor).astype(DType.UINT64)
