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
from roundel.ir.dims import divide_exactly, is_static, product, terms_of
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.tensor.creation import Fill, ShapeOf
from roundel.ops.tensor.reshape_pad import Reshape
from roundel.ops.tensor.tile_reverse import BroadcastTo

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


def is_nonnegative(dim: Dim) -> bool:
    """Checks that a dimension is at least 0 whatever the values of its symbols."""
    return all(factor >= 0 for _, factor in terms_of(dim))


def _less(a: Dim, b: Dim) -> bool | None:
    if is_nonnegative(b - a - 1):
        return True
    return False if is_nonnegative(a - b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _less(a, b) or _less(b, a) else None


def _maximum(a: Dim, b: Dim) -> Dim | None:
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else None


def _minimum(a: Dim, b: Dim) -> Dim | None:
    if is_nonnegative(a - b):
        return b
    return a if is_nonnegative(b - a) else None


def _multiply(a: Dim, b: Dim) -> Dim | None:
    result = a * b
    return result if sum(len(symbols) for symbols, _ in terms_of(result)) <= _MAX_SYMBOLS else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    return divide_exactly(a, b)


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
    "MAXIMUM": _elementwise(_maximum),
    "MINIMUM": _elementwise(_minimum),
    "EQUAL": _elementwise(_equal),
    "LESS": _elementwise(_less),
    "GREATER": _elementwise(lambda a, b: _less(b, a)),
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
}


class ShapeValues:
    """Holds what is known of the elements of one graph's shape-like tensors."""

    def __init__(self) -> None:
        self._elements: dict[Tensor, Array] = {}
        #: The dimensions that some tensor has, which have therefore passed the limits on size.
        self._measured: set[Dim] = set()

    def elements(self, tensor: Tensor) -> Array:
        """Returns an object array of dimensions, with None for each element that is unknown."""
        if tensor.value is not None:
            return tensor.value.astype(object)
        if tensor in self._elements:
            return self._elements[tensor]
        return np.full(tensor.static_shape, None)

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
            self._measured.update(op.x.shape)
            return [np.array(op.x.shape, object)]
        operands = op.node.operands
        options = op.node.options.fields if op.node.options else {}
        if op.name not in _RULES or options.get("fused_activation_function"):
            return None
        if not all(is_shape_like(t) or (t.is_constant and t.size == 0) for t in operands):
            return None
        return _RULES[op.name](op, *map(self.elements, operands))

    def output_shape(self, op: Operator) -> InferredShape:
        """Infers the shape for an operator whose shape input is computed at run time.

        Raises ShapeUndecidedError unless that shape is valid for every value of its symbols.
        """
        shape_input = op.unknown_shape_inputs[0]
        if shape_input not in self._elements or shape_input.rank != 1:
            raise ShapeUndecidedError
        dims = self._elements[shape_input].tolist()
        symbolic = {dim for dim in dims if not isinstance(dim, int)}
        if None in symbolic or not symbolic:
            raise ShapeUndecidedError
        if isinstance(op, Fill | BroadcastTo) and symbolic <= self._measured:
            return op.infer_from_shape(dims)
        if isinstance(op, TransposeConv) and dims[:1] == [op.x.shape[0]] and is_static(dims[1:]):
            return op.infer_from_shape(dims)
        if isinstance(op, Reshape) and all(map(is_nonnegative, symbolic)) and 0 not in dims:
            shape = op.infer_from_shape(dims)
            if product(dim or 0 for dim in shape) == op.x.size:
                return shape
        raise ShapeUndecidedError


def _is_int32(element: Dim | None) -> bool:
    return isinstance(element, int) and abs(element) < _INT32_LIMIT
