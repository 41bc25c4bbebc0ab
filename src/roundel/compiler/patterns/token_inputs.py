"""Finds what computes a hybrid layer's input row by row: a norm, elementwise work and a rotation.

A rotation is a float FULLY_CONNECTED on blocks of each row, and is known by its weights, which
are Sylvester's Hadamard matrix. The optimizer may have folded a scale into its columns, or a shift
into its bias.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.compiler.patterns.operator_graph import OperatorGraph, as_rearrangement
from roundel.ir import Array, Dim, DType, Tensor
from roundel.kernels.lowering.registry import has_expression
from roundel.ops import Operator
from roundel.ops.core.fused_activation import Activation
from roundel.ops.math.elementwise import Sub
from roundel.ops.math.reduction import Mean
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.normalization import RmsNorm
from roundel.ops.tensor.reshape import Reshaping

#: An expression repeats each value that it uses twice, so its size can double with each operator.
_MAX_OPERATORS = 10
_BLOCK_SIZES = {2**bits for bits in range(2, 11)}


class Rotation(NamedTuple):
    """Maps each block x to gain * H(x * factors + offsets), where H has entries of ±1."""

    layer: FullyConnected
    gain: float
    factors: Array
    offsets: Array

    @classmethod
    def of(cls, op: Operator | None, width: int) -> "Rotation | None":
        """Returns the rotation that an operator is, if it is one of blocks that divide `width`."""
        if not isinstance(op, FullyConnected) or not _is_float(op) or op.has_shuffled_weights:
            return None
        size = op.weights.shape[0]
        if not isinstance(size, int) or size not in _BLOCK_SIZES or width % size:
            return None
        if op.weights.shape[1] != size or op.fused_activation_function is not Activation.NONE:
            return None
        weights, bias = op.weights.value, op.bias.value if op.bias else np.zeros(size)
        if weights is None or bias is None:
            return None
        indices = np.arange(size)
        signs = np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1)
        gain = float(np.abs(weights[0]).max())
        if not 0 < gain < np.inf or not np.array_equal(weights, signs * weights[0]):
            return None
        return cls(op, gain, weights[0] / gain, signs @ bias.reshape(-1) / (size * gain))


class TokenInput(NamedTuple):
    """The operators that one kernel can compute while it quantizes a matrix's rows."""

    #: In execution order. Only a norm's and those after it may have other readers.
    operators: Sequence[Operator]
    #: The last of the operators that are not reshapes, if it is a rotation.
    rotation: Rotation | None
    norm: RmsNorm | None


def find_token_input(
    x: Tensor, layers: Sequence[Operator], width: int, dataflow: OperatorGraph
) -> TokenInput:
    """Returns the operators before x to fuse, given the layers that read it as rows of `width`."""
    taken: list[Operator] = []

    def private_producer(tensor: Tensor) -> Operator | None:
        is_private = all(op in layers or op in taken for op in dataflow.consumers(tensor))
        return dataflow.producer(tensor) if is_private and not dataflow.is_output(tensor) else None

    while (op := private_producer(x)) and _is_reshape(op):
        taken.append(op)
        x = op.node.operands[0]
    # A fused rotation or norm sums in its own order, which strict floats forbid.
    may_sum = not layers[0].node.strict
    if rotation := Rotation.of(private_producer(x) if may_sum else None, width):
        taken.append(rotation.layer)
        x = rotation.layer.x
    if may_sum and (found := _from_norm(x, width, dataflow)):
        norm, operators = found
        return TokenInput([*operators, *reversed(taken)], rotation, norm)
    pending, limit = [x], len(taken) + _MAX_OPERATORS
    while pending and len(taken) < limit:
        op = private_producer(pending.pop())
        if op and op not in taken and (_is_reshape(op) or _is_row_map(op, width)):
            taken.append(op)
            pending += data_operands(op)
    # An operator is taken only after all that read its result.
    return TokenInput(taken[::-1], rotation, None)


def data_operands(op: Operator) -> Sequence[Tensor]:
    """Returns the operands whose elements the fused kernel reads."""
    has_settings = isinstance(op, Reshaping | Mean | FullyConnected)
    return op.node.operands[:1] if has_settings else op.node.operands


def _from_norm(
    x: Tensor, width: int, dataflow: OperatorGraph
) -> tuple[RmsNorm, list[Operator]] | None:
    """Returns a norm and the operators from its start to x, if they need only constants besides.

    They can then all run where the norm did, before anything else reads one of their results.
    """
    chain: list[Operator] = []
    while not isinstance(op := dataflow.producer(x), RmsNorm):
        if not op or len(chain) == _MAX_OPERATORS:
            return None
        computed = [tensor for tensor in data_operands(op) if not tensor.is_constant]
        if len(computed) != 1 or not (_is_reshape(op) or _is_row_map(op, width)):
            return None
        if computed[0].size != x.size:
            return None
        chain.insert(0, op)
        (x,) = computed
    if not _is_float(op) or op.x.shape[-1] != width:
        return None
    return op, [*mean_subtraction(op.x, dataflow), op, *chain]


def mean_subtraction(x: Tensor, dataflow: OperatorGraph) -> list[Operator]:
    """Returns the MEAN and the SUB that make an RMS norm of x into a layer norm, if they do."""
    sub = dataflow.producer(x)
    if not isinstance(sub, Sub) or not dataflow.has_one_use(x) or not _is_float(sub):
        return []
    mean = dataflow.producer(sub.b)
    if not isinstance(mean, Mean) or mean.x is not sub.a or not dataflow.has_one_use(sub.b):
        return []
    is_by_row = not mean.unknown_shape_inputs and mean.reduced_axes == (x.rank - 1,)
    return [mean, sub] if is_by_row and mean.output.shape == (*x.shape[:-1], 1) else []


def _is_float(op: Operator) -> bool:
    tensors = *op.node.operands, *op.outputs
    return all(tensor.dtype is DType.FLOAT32 for tensor in tensors) and not op.node.touches_state


def _is_reshape(op: Operator) -> bool:
    is_plain = isinstance(as_rearrangement(op), Reshaping) and not op.node.touches_state
    return is_plain and op.node.operands[0].dtype is DType.FLOAT32


def _is_row_map(op: Operator, width: Dim) -> bool:
    """Whether it is elementwise, and each operand is the whole matrix or the same for all rows."""
    if not has_expression(op) or not _is_float(op):
        return False
    shape = op.output.shape
    return shape[-1:] == (width,) and all(
        tensor.shape == shape or set(tensor.shape[:-1]) <= {1} for tensor in op.node.operands
    )
