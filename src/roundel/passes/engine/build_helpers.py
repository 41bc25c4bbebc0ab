"""Tests and adds the constants and small nodes that many rules need, folding where possible."""

import numpy as np
import numpy.typing as npt

from roundel.ir import Array, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.tensor.reshape import Transpose
from roundel.passes.engine.editor import Editor, require


def floats(values: Array | float) -> Array:
    """Returns a float32 array for a new constant. Declines values that are not finite."""
    rounded = np.asarray(values, np.float32)
    require(np.isfinite(rounded).all(), "a constant would not be finite")
    return rounded


def int32(values: npt.ArrayLike) -> Array:
    return np.asarray(values).astype(np.int32)


def is_filled_with(tensor: Tensor, number: object) -> bool:
    """Whether the tensor is a constant whose elements all equal the number."""
    value = tensor.value
    # The first element rules out most weights, without a pass over them all.
    if value is None or (value.size and value.flat[0] != number):
        return False
    return bool((value == number).all())


def activated(g: Editor, x: Tensor, activation: Activation) -> Tensor:
    return x if activation is Activation.NONE else g.add(activation.name, x)


def vector(g: Editor, tensor: Tensor) -> Tensor:
    """Returns the tensor flattened to rank 1."""
    if tensor.rank == 1:
        return tensor
    if tensor.value is not None:
        return Tensor.constant(g.fresh_name("vector"), tensor.value.reshape(-1))
    return g.add("RESHAPE", tensor, int32([-1]), new_shape=(-1,))


def transposed(g: Editor, matrix: Tensor) -> Tensor:
    """Returns the transposed matrix, folding a constant or cancelling a TRANSPOSE if it can."""
    if matrix.value is not None:
        return Tensor.constant(g.fresh_name("transposed"), matrix.value.T)
    op = g.producer(matrix)
    if (
        isinstance(op, Transpose)
        and op.permutation.value is not None
        and op.permutation.value.tolist() == [1, 0]
    ):
        return op.x
    return g.add("TRANSPOSE", matrix, int32([1, 0]))
