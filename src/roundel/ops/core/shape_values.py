"""Evaluates shape arithmetic symbolically, for shape inference and for the ONNX importer.

Exporters write a dynamic reshape as SHAPE, some integer arithmetic, then RESHAPE. Propagating the
elements of those small tensors as symbolic dimensions (ONNX calls this data propagation) tells the
result's shape in the input's own symbols, so that one compiled program serves every input size.

To follow another operator, add it to `_RULES`.
"""

from collections.abc import Callable, Sequence
from operator import add, sub
from typing import TypeAlias

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import always_at_most, divide_exactly, is_static, maximum, minimum, terms_of
from roundel.ir.guards import active_env, assume_at_most
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.declaration import Operator, ShapeUndecidedError
from roundel.ops.core.registry import bind
from roundel.ops.tensor.creation import ShapeOf

#: A tensor with more elements is taken not to hold a shape.
MAX_SHAPE_ELEMENTS = 64
#: The most symbols in a product. Without a limit, repeated squaring would never end.
_MAX_SYMBOLS = 16
_INT32_LIMIT = 2**31

#: Takes an operator and, for each input, an object array whose elements are a `Dim` or, where
#: unknown, None. Returns such an array for each output, or None if it can tell nothing.
Rule: TypeAlias = Callable[..., Sequence[Array] | None]


def is_shape_like(tensor: Tensor) -> bool:
    """Checks that a tensor holds a few plain integers or booleans."""
    size = tensor.size
    is_small = isinstance(size, int) and 0 < size <= MAX_SHAPE_ELEMENTS
    return is_small and tensor.dtype in (*INDEX_TYPES, DType.BOOL)


def symbolic_tensor(like: Tensor, elements: Array) -> Tensor:
    """Returns a tensor that stands for these dimensions, and has no producer."""
    if is_static(elements.flat):
        return Tensor.constant(
            like.name, elements.astype(like.dtype.numpy).reshape(like.static_shape)
        )
    return Tensor(like.name, like.dtype, like.shape, symbolic_value=tuple(elements.flat))


def is_nonnegative(dim: Dim) -> bool:
    """Checks that a dimension is at least 0 whatever the values of its symbols."""
    return always_at_most(0, dim)


def _less(a: Dim, b: Dim) -> bool | None:
    if always_at_most(a + 1, b):
        return True
    return False if always_at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _less(a, b) or _less(b, a) else None


def _floor_divide(a: Dim, b: Dim) -> Dim | None:
    return a // b if assume_at_most(1, b) else None


def _floor_modulo(a: Dim, b: Dim) -> Dim | None:
    quotient = _floor_divide(a, b)
    return None if quotient is None else a - quotient * b


def _multiply(a: Dim, b: Dim) -> Dim | None:
    result = a * b
    return result if sum(len(symbols) for symbols, _ in terms_of(result)) <= _MAX_SYMBOLS else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    """DIV rounds toward zero."""
    if not assume_at_most(1, b):
        return None if active_env() else divide_exactly(a, b)
    if (exact := divide_exactly(a, b)) is not None:
        return exact
    if assume_at_most(0, a):
        return a // b
    return -(-a // b) if assume_at_most(a, 0) else None


def _elementwise(function: Callable[[Dim, Dim], Dim | None]) -> Rule:
    on_arrays = np.frompyfunc(lambda a, b: None if None in (a, b) else function(a, b), 2, 1)
    return lambda op, a, b: [on_arrays(a, b)]


def _select(op: Operator, condition: Array, a: Array, b: Array) -> list[Array]:
    def choose(test: bool | None, if_true: Dim | None, if_false: Dim | None) -> Dim | None:
        if test is None:
            return None
        return if_true if test else if_false

    return [np.asarray(np.frompyfunc(choose, 3, 1)(condition, a, b), object)]


def _cast(op: Operator, x: Array) -> list[Array] | None:
    return None if DType.BOOL in (op.node.operands[0].dtype, op.output.dtype) else [x]


def _reduce_prod(op: Operator, x: Array, axes: Array) -> list[Array] | None:
    if op.output.size != 1 or None in x.flat:
        return None
    total: Dim | None = 1
    for factor in x.flat:
        total = None if total is None else _multiply(total, factor)
    return [np.array(total, object)]


def _concatenate(op: Operator, *arrays: Array) -> list[Array]:
    return [np.asarray(op.evaluate(*arrays), object)]


def _rearrange(op: Operator, x: Array, *_: Array) -> Sequence[Array] | None:
    """Runs an operator that moves the elements of its first input as its constant inputs say."""
    others = op.node.operands[1:]
    if all(dim is None for dim in x.flat) or any(tensor.value is None for tensor in others):
        return None
    results = op.evaluate(x, *(tensor.value for tensor in others))
    return [np.asarray(results, object)] if op.output_count == 1 else list(results)


_RULES: dict[str, Rule] = {
    "ADD": _elementwise(add),
    "SUB": _elementwise(sub),
    "MUL": _elementwise(_multiply),
    "DIV": _elementwise(_divide),
    "FLOOR_DIV": _elementwise(_floor_divide),
    "FLOOR_MOD": _elementwise(_floor_modulo),
    "MAXIMUM": _elementwise(maximum),
    "MINIMUM": _elementwise(minimum),
    "EQUAL": _elementwise(_equal),
    "LESS": _elementwise(_less),
    "GREATER": _elementwise(lambda a, b: _less(b, a)),
    "NEG": lambda op, x: _elementwise(sub)(op, np.array(0, object), x),
    "SELECT_V2": _select,
    "CAST": _cast,
    "REDUCE_PROD": _reduce_prod,
    "CONCATENATION": _concatenate,
    "PACK": _concatenate,
    "RESHAPE": _rearrange,
    "SQUEEZE": _rearrange,
    "EXPAND_DIMS": _rearrange,
    "SLICE": _rearrange,
    "STRIDED_SLICE": _rearrange,
    "GATHER": _rearrange,
    "UNPACK": _rearrange,
    "TRANSPOSE": _rearrange,
    "REVERSE_V2": _rearrange,
}


class ShapeValues:
    """Holds what is known of the elements of one graph's shape-like tensors."""

    def __init__(self) -> None:
        self._elements: dict[Tensor, Array] = {}

    def elements(self, tensor: Tensor) -> Array:
        """Returns an object array of dimensions, with None for each element that is unknown."""
        if tensor.value is not None:
            return tensor.value.astype(object)
        if tensor.symbolic_value is not None:
            return np.array(tensor.symbolic_value, object).reshape(tensor.static_shape)
        if tensor in self._elements:
            return self._elements[tensor]
        return np.full(tensor.static_shape, None)

    def assign(self, tensor: Tensor, elements: Array) -> None:
        self._elements[tensor] = elements.reshape(tensor.static_shape)

    def propagate(self, op: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Records the elements of a node's shaped outputs. Returns constants if all are numbers."""
        if not all(map(is_shape_like, outputs)):
            return None
        op.outputs = tuple(outputs)
        results = self._evaluate(op)
        if results is None:
            return None
        for tensor, result in zip(outputs, results, strict=True):
            elements = np.asarray(result, object).reshape(tensor.static_shape)
            # Past the range of its type the real result wraps.
            low, high = (0, 1) if tensor.dtype is DType.BOOL else tensor.dtype.limits
            if all(low <= n <= high for n in elements.flat if isinstance(n, int)):
                self._elements[tensor] = elements
        known = {tensor: self.elements(tensor) for tensor in outputs}
        if not all(_is_int32(n) for elements in known.values() for n in elements.flat):
            return None
        return [Tensor.constant(t.name, array.astype(t.dtype.numpy)) for t, array in known.items()]

    def _evaluate(self, op: Operator) -> Sequence[Array] | None:
        if isinstance(op, ShapeOf):
            return [np.array(op.x.shape, object)]
        operands = op.node.operands
        options = op.node.options.fields if op.node.options else {}
        if op.name not in _RULES or options.get("fused_activation_function"):
            return None
        if not all(is_shape_like(t) or (t.is_constant and t.size == 0) for t in operands):
            return None
        return _RULES[op.name](op, *map(self.elements, operands))

    def with_symbolic_inputs(self, op: Operator) -> Operator:
        """Binds the node again, with the values of the shape inputs that it gets at run time."""
        symbolic = {}
        for tensor in op.unknown_shape_inputs:
            if tensor.symbolic_value is None:
                if tensor not in self._elements or None in self._elements[tensor].flat:
                    raise ShapeUndecidedError
                symbolic[tensor] = symbolic_tensor(tensor, self._elements[tensor])
        return bind(op.node.rewired(symbolic)) if symbolic else op


def _is_int32(element: Dim | None) -> bool:
    return isinstance(element, int) and abs(element) < _INT32_LIMIT
