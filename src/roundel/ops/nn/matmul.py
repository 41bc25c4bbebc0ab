"""Declares FULLY_CONNECTED and the batched matrix multiplications."""

from collections.abc import Sequence
from enum import IntEnum
from typing import ClassVar

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.encodings import GGML_BLOCK
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_quantized,
    expect_quantized_weights,
    expect_rank,
    expect_zero_point_in_range,
)
from roundel.ops.core.declaration import InferredShape, Operator, TypeSignature
from roundel.ops.core.fused_activation import Activation, activate, requantize, without_zero_point
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.shapes import broadcast
from roundel.ops.core.traits import Forms, Support
from roundel.ops.core.value import Gradients, Value
from roundel.ops.nn.weighted import (
    Arithmetic,
    Weighted,
    requantize_int64,
)
from roundel.ops.numerics.fixed_point import Multiplier
from roundel.ops.numerics.hybrid import fake_quantize_blocks, quantize_rows


class WeightsFormat(IntEnum):
    DEFAULT = 0
    SHUFFLED4x16INT8 = 1
    SHUFFLED16x1FLOAT32 = 127


#: The rows and columns of the blocks that are stored one after another.
_SHUFFLED_BLOCKS = {
    WeightsFormat.SHUFFLED4x16INT8: (4, 16),
    WeightsFormat.SHUFFLED16x1FLOAT32: (16, 1),
}


@operator("FULLY_CONNECTED", options="FullyConnectedOptions")
class FullyConnected(Weighted):
    """x @ weights.T + bias, with x read as rows that are as long as those of the weights."""

    keep_num_dims: bool = False
    weights_format: WeightsFormat = WeightsFormat.DEFAULT
    asymmetric_quantize_inputs: bool = False

    weights_rank = 2
    weight_channel_axis = 0
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        super().check()
        if self.has_shuffled_weights:
            block = _SHUFFLED_BLOCKS[self.weights_format]
            expect(
                self.weights.data is not None
                and (self.weights.dtype is DType.UINT8) == (block == (4, 16))
                and not np.mod(self.weights.static_shape, block).any(),
                f"tensor {self.weights} cannot be a constant in {self.weights_format.name}",
            )
        depth = self.weights.shape[1]
        if self.keep_num_dims:
            expect_rank(self.x, 1, MAX_RANK)
            expect_equal("the input size", self.x, self.x.shape[-1], self.weights, depth)
        else:
            expect(
                must_be_at_most(1, depth) and must_equal(self.x.size % depth, 0),
                f"tensor {self.x} does not divide into rows as long as those of {self.weights}",
            )

    @property
    def weight_zero_points(self) -> Array:
        if self.x.dtype is DType.INT8 and self.weights.scales.size == 1:
            return np.array([self.weights.zero_point])
        return super().weight_zero_points

    @property
    def has_shuffled_weights(self) -> bool:
        return self.weights_format is not WeightsFormat.DEFAULT

    @property
    def quantizes_asymmetrically(self) -> bool:
        return self.asymmetric_quantize_inputs

    @property
    def input_block_size(self) -> int | None:
        """The blocks in which the input is quantized to int8, to match those of the weights."""
        blocks = self.weights.blocks
        if self.has_shuffled_weights or not (blocks or self.weights.block_type):
            return None
        if not blocks:
            return GGML_BLOCK
        is_whole = not (blocks.size % GGML_BLOCK or self.weights.static_shape[1] % blocks.size)
        return blocks.size if is_whole and not blocks.is_dequantized else None

    @property
    def has_blocks(self) -> bool:
        """Whether it multiplies blocks of weights by blocks of int8 inputs."""
        return self.input_block_size is not None

    @property
    def hybrid_axes(self) -> int:
        return 1

    def plain_weights(self, stored: Array) -> Array:
        if self.has_shuffled_weights:
            rows, depth = stored.shape
            block_rows, block_columns = _SHUFFLED_BLOCKS[self.weights_format]
            blocks = stored.reshape(
                rows // block_rows, depth // block_columns, block_rows, block_columns
            )
            stored = blocks.transpose(0, 2, 1, 3).reshape(rows, depth)
            stored = stored ^ 0x80 if stored.dtype == np.uint8 else stored
        return super().plain_weights(stored)

    def infer(self) -> InferredShape:
        if self.keep_num_dims:
            return [*self.x.shape[:-1], self.channels]
        return [self.x.size // self.weights.shape[1], self.channels]

    def macs(self) -> Dim:
        return self.x.size * self.channels

    def sums(self, x: Array, weights: Array) -> Array:
        return np.asarray(x @ weights.T)

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Array:
        rows = x.reshape(*self.output.static_shape[:-1], weights.shape[1])
        size = self.input_block_size
        return self.evaluate_layer(
            fake_quantize_blocks(rows, size) if size else rows, weights, bias
        )

    def vjp(self, g: Value, y: Value, x: Value, weights: Value, bias: Value | None) -> Gradients:
        units, depth = weights.shape
        rows, g = x.reshape([-1, depth]), g.reshape([-1, units])
        by_x = g.matmul(self.real_weights(weights)).reshape(x.shape)
        return [by_x, g.matmul(rows, transpose_a=True), self.bias_gradient(g, bias)]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_row(self, self.x)


class MatrixProduct(Operator):
    """The base of the matrix multiplications, whose leading axes broadcast."""

    lhs: Tensor
    rhs: Tensor

    signatures: ClassVar[Sequence[TypeSignature]] = ((DType.FLOAT32,) * 3,)

    learned_inputs = ("lhs", "rhs")

    @property
    def transposed(self) -> tuple[bool, bool]:
        raise NotImplementedError

    @property
    def quantizes_asymmetrically(self) -> bool:
        return False

    @property
    def arithmetic(self) -> Arithmetic:
        if self.lhs.dtype is DType.FLOAT32:
            return Arithmetic.FLOAT if self.rhs.dtype is DType.FLOAT32 else Arithmetic.HYBRID
        return Arithmetic.WIDE if self.lhs.dtype is DType.INT16 else Arithmetic.INTEGER

    def check(self) -> None:
        expect_rank(self.lhs, 2, MAX_RANK)
        expect_rank(self.rhs, 2, MAX_RANK)
        expect_equal(
            "the contracted dimension", self.lhs, self.lhs_matrix[1], self.rhs, self.rhs_matrix[0]
        )
        if self.arithmetic is Arithmetic.HYBRID:
            expect_quantized_weights(self.rhs, -2 if self.transposed[1] else -1)
            expect(not self.rhs.zero_point, f"tensor {self.rhs} must have a zero point of 0")
        elif self.output.dtype is DType.INT32:
            for operand in (self.lhs, self.rhs):
                expect_zero_point_in_range(operand)
        elif self.arithmetic is not Arithmetic.FLOAT:
            expect_quantized(self.lhs, self.rhs, self.output)

    @property
    def lhs_matrix(self) -> Shape:
        return self.lhs.shape[-2:][:: -1 if self.transposed[0] else 1]

    @property
    def rhs_matrix(self) -> Shape:
        return self.rhs.shape[-2:][:: -1 if self.transposed[1] else 1]

    def multiplier(self) -> Multiplier:
        return Multiplier.of(self.lhs.scale * self.rhs.scale / self.output.scale)

    def infer(self) -> InferredShape:
        batch = broadcast(self.lhs.shape[:-2], self.rhs.shape[:-2])
        return [*batch, self.lhs_matrix[0], self.rhs_matrix[1]]

    def macs(self) -> Dim:
        return self.output.size * self.lhs_matrix[1]

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        a, b = (x.mT if flip else x for x, flip in zip((lhs, rhs), self.transposed, strict=True))
        if self.arithmetic is Arithmetic.HYBRID:
            quantized, scales = quantize_rows(a, asymmetric=self.quantizes_asymmetrically)
            return np.asarray(
                quantized.astype(np.float64) @ b * scales * self.rhs.scales, np.float32
            )
        a, b = without_zero_point(a, self.lhs), without_zero_point(b, self.rhs)
        sums = a.astype(np.float64) @ b.astype(np.float64)
        if self.arithmetic is Arithmetic.FLOAT:
            return sums.astype(np.float32)
        if self.output.dtype is DType.INT32:
            return sums.astype(np.int64).astype(np.int32)
        if self.arithmetic is Arithmetic.WIDE:
            quantized = requantize_int64(
                sums.astype(np.int64), self.multiplier(), self.output.zero_point
            )
            return activate(quantized, Activation.NONE, self.output)
        return requantize(sums.astype(np.int64), self.multiplier(), self.output)

    def vjp(self, g: Value, y: Value, lhs: Value, rhs: Value) -> Gradients:
        if self.arithmetic is not Arithmetic.FLOAT:
            raise UnsupportedError("with integer weights")
        left, right = self.transposed
        by_lhs = rhs.matmul(g, right, True) if left else g.matmul(rhs, False, not right)
        if rhs.rank == 2 and not left:
            # One product over all the rows, and not one for each matrix of the batch.
            lhs, g = lhs.reshape([-1, lhs.shape[-1]]), g.reshape([-1, g.shape[-1]])
        return [by_lhs, g.matmul(lhs, True, left) if right else lhs.matmul(g, not left)]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.broadcasting(self, 3)


@operator("BATCH_MATMUL", options="BatchMatMulOptions")
class BatchMatMul(MatrixProduct):
    """lhs @ rhs on the last two axes, either of them transposed first; the others broadcast."""

    adjoint_lhs: bool = False
    adjoint_rhs: bool = False
    asymmetric_quantize_inputs: bool = False

    signatures = (
        (DType.FLOAT32, (DType.FLOAT32, DType.INT8), DType.FLOAT32),
        (DType.INT8, DType.INT8, (DType.INT8, DType.INT32)),
        (DType.UINT8,) * 3,
        (DType.INT16, (DType.INT8, DType.INT16), DType.INT16),
    )
    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 qint16", ranks=(2, 5))
    tflite_micro = Support("float32 qint8 qint16", ranks=(2, 5))

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.adjoint_lhs, self.adjoint_rhs

    @property
    def quantizes_asymmetrically(self) -> bool:
        return self.asymmetric_quantize_inputs


@custom_operator("BatchMatMulV2")
class BatchMatMulV2(MatrixProduct):
    """TensorFlow's name for BATCH_MATMUL."""

    adj_x: bool = False
    adj_y: bool = False

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.adj_x, self.adj_y


@custom_operator("MatMul")
class MatMul(MatrixProduct):
    """TensorFlow's product of two matrices."""

    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.transpose_a, self.transpose_b
