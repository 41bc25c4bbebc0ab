"""What is known of the short integer tensors that exporters compute shapes with."""

from collections.abc import Callable
from math import prod

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import divide_exactly, is_static, terms_of
from roundel.ops import Operator
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.tensor.concat_split import ConcatBase
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.reshape_pad import Reshaping
from roundel.ops.tensor.slicing import StridedSlice

#: A longer tensor is no shape.
_MAX_LENGTHS = 64
#: A product with more symbols is no length. Without a limit, repeated squaring would never end.
_MAX_SYMBOLS = 16


def is_natural(dim: Dim) -> bool:
    """Whether it cannot be negative."""
    return all(factor >= 0 for _, factor in terms_of(dim))


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if is_natural(a + b * -1 + -1) or is_natural(b + a * -1 + -1) else None


def _less(a: Dim, b: Dim) -> bool | None:
    if is_natural(b + a * -1 + -1):
        return True
    return False if is_natural(a + b * -1) else None


def _product(a: Dim, b: Dim) -> Dim | None:
    result = a * b
    return result if sum(len(symbols) for symbols, _ in terms_of(result)) <= _MAX_SYMBOLS else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    return divide_exactly(a, b)


_RULES: dict[str, Callable[[Dim, Dim], Dim | None]] = {
    "ADD": lambda a, b: a + b,
    "SUB": lambda a, b: a + b * -1,
    "MUL": _product,
    "DIV": _quotient,
    "EQUAL": _equal,
    "LESS": _less,
    "GREATER": lambda a, b: _less(b, a),
    "MAXIMUM": lambda a, b: a if _less(a, b) is False else b if _less(b, a) is False else None,
    "MINIMUM": lambda a, b: b if _less(a, b) is False else a if _less(b, a) is False else None,
}


def is_short(tensor: Tensor) -> bool:
    countable = tensor.dtype in (*INDEX_TYPES, DType.BOOL) and is_static(tensor.shape)
    return countable and 0 < prod(tensor.static_shape) <= _MAX_LENGTHS


class Lengths:
    def __init__(self) -> None:
        self._known: dict[Tensor, Array] = {}

    def of(self, tensor: Tensor) -> Array:
        """For each element of a short tensor: a number, a polynomial, or None if unknown."""
        if tensor.value is not None:
            return tensor.value.astype(object)
        return self._known.get(tensor, np.full(tensor.static_shape, None))

    def follow(self, op: Operator) -> Array | None:
        """Notes what a node gives. Returns its value if that turns out to be a constant."""
        if len(op.outputs) != 1 or not is_short(op.output):
            return None
        result = self._result(op)
        if result is None:
            return None
        result = self._known[op.output] = np.asarray(result, object).reshape(op.output.static_shape)
        if all(isinstance(number, int) and abs(number) < 2**31 for number in result.flat):
            return result.astype(op.output.dtype.numpy)
        return None

    def _result(self, op: Operator) -> Array | None:
        operands = op.node.operands
        if op.name == "SHAPE":
            return np.array(operands[0].shape, object)
        if not all(map(is_short, operands)):
            return None
        first, *others = arrays = list(map(self.of, operands))
        if rule := _RULES.get(op.name):
            each = np.frompyfunc(lambda a, b: None if None in (a, b) else rule(a, b), 2, 1)
            return np.asarray(each(*arrays), object)
        if op.name == "SELECT_V2":
            each = np.frompyfunc(
                lambda test, a, b: None if test is None else a if test else b, 3, 1
            )
            return np.asarray(each(*arrays), object)
        if op.name == "CAST" and DType.BOOL not in (operands[0].dtype, op.output.dtype):
            return first
        if op.name == "REDUCE_PROD" and op.output.size == 1 and None not in first.flat:
            total: Dim | None = 1
            for factor in first.flat:
                total = total and _product(total, factor)
            return np.array(total, object)
        if isinstance(op, ConcatBase):
            return np.asarray(op.evaluate(first, *others), object)
        indices = [tensor.value for tensor in operands[1:] if tensor.value is not None]
        if isinstance(op, Reshaping | StridedSlice | Gather) and len(indices) == len(others):
            return np.asarray(op.evaluate(first, *indices), object)
        return None
