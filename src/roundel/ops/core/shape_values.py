"""Follows symbolic lengths from SHAPE to the operators that make a shape of them again.

Exporters write a reshape of a dynamic batch that way, and one program can then serve every batch.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from roundel.ir import Array, Dim, Tensor
from roundel.ir.dims import is_static, product, terms_of
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError
from roundel.ops.nn.transpose_conv import TransposeConv
from roundel.ops.tensor.concat_split import ConcatBase, Unpack
from roundel.ops.tensor.creation import Fill, ShapeOf
from roundel.ops.tensor.gather import Gather
from roundel.ops.tensor.reshape_pad import Reshape, Reshaping
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.tile_reverse import BroadcastTo

#: A longer tensor is no shape.
MAX_LENGTHS = 64


class Lengths:
    """The integer tensors of one graph whose elements are known as polynomials."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Array] = {}
        #: The lengths that some tensor has, which have passed the limits on size.
        self._measured: set[Dim] = set()

    def shape_of(self, op: Operator) -> InferredShape:
        """The output's shape, for an operator whose shape input is not a constant."""
        given = op.unknown_shape_inputs[0]
        if given not in self._values or given.rank != 1:
            raise ShapeUndecidedError
        dims: list[Dim] = self._values[given].tolist()
        symbolic = {dim for dim in dims if not isinstance(dim, int)}
        if isinstance(op, Fill | BroadcastTo) and symbolic <= self._measured:
            return op.infer_from_shape(dims)
        if isinstance(op, TransposeConv) and dims[:1] == [op.x.shape[0]] and is_static(dims[1:]):
            return op.infer_from_shape(dims)
        is_positive = all(factor > 0 for dim in symbolic for _, factor in terms_of(dim))
        if isinstance(op, Reshape) and is_positive and 0 not in dims:
            shape = op.infer_from_shape(dims)
            if product(dim or 0 for dim in shape) == op.x.size:
                return shape
        raise ShapeUndecidedError

    def follow(self, op: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Notes what a node gives. Returns constants for its outputs if no symbol is left."""
        if not all(t.dtype in INDEX_TYPES and _is_short(t) for t in outputs):
            return None
        op.outputs = tuple(outputs)
        results = self._results(op)
        if results is None:
            return None
        shaped = {t: r.reshape(t.static_shape) for t, r in zip(outputs, results, strict=True)}
        if not all(is_static(result.flat) for result in results):
            self._values.update(shaped)
            return None
        if any(abs(number) >= 2**31 for result in results for number in result.flat):
            return None
        return [Tensor.constant(t.name, value.astype(t.dtype.numpy)) for t, value in shaped.items()]

    def _results(self, op: Operator) -> list[Array] | None:
        operands = op.node.operands
        if isinstance(op, ShapeOf):
            self._measured.update(op.x.shape)
            return [np.array(op.x.shape, object)]
        followed = [tensor in self._values for tensor in operands]
        if not any(followed) or not all(t in self._values or t.is_constant for t in operands):
            return None
        arrays = [np.asarray(self._values.get(tensor, tensor.value)) for tensor in operands]
        options = op.node.options.fields if op.node.options else {}
        if options.get("fused_activation_function"):
            return None
        if op.name == "MUL":
            return [np.array(arrays[0].astype(object) * arrays[1].astype(object), object)]
        if any(followed[1:]) and not isinstance(op, ConcatBase):
            return None
        if op.name == "CAST":
            return arrays
        if op.name == "REDUCE_PROD" and op.output.size == 1:
            return [np.array(prod(arrays[0].flat), object)]
        if isinstance(op, Unpack):
            return op.evaluate(*arrays)
        if isinstance(op, ConcatBase | Reshaping | Slice | StridedSlice | Gather):
            return [np.asarray(op.evaluate(*arrays), object)]
        return None


def _is_short(tensor: Tensor) -> bool:
    return isinstance(tensor.size, int) and 0 < tensor.size <= MAX_LENGTHS
