"""Declares binary-coding quantization (BCQ): each row is a sum of a few scaled sign vectors.

ONE publishes no kernel for it, and its files leave the layout open. Here a cluster's bit planes
are stored row by row, the least significant bit of a word comes first, and a set bit means +1.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import (
    INDEX_TYPES,
    expect,
    expect_equal,
    expect_positive,
    expect_rank,
    known,
)
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, index_out_of_range
from roundel.ops.core.fused_activation import Activated
from roundel.ops.core.registry import operator

WORD_BITS = 32
_MOST_PLANES = 32


class Cluster(NamedTuple):
    """A run of consecutive rows that have the same number of bit planes."""

    first_row: int
    rows: int
    first_plane: int
    bits: int


class BcqMatrix(NamedTuple):
    """The tensors of one BCQ weight matrix."""

    scales: Tensor
    binary: Tensor
    table: Tensor
    columns: int

    def check(self) -> None:
        expect_rank(self.scales, 1)
        expect_rank(self.binary, 2)
        expect_positive(hidden_size=self.columns)
        expect(
            self.table.rank == 2 and must_equal(self.table.shape[1], 2),
            f"tensor {self.table} should be [clusters, 2]",
        )
        expect_equal(
            "the plane count", self.scales, self.scales.size, self.binary, self.binary.shape[0]
        )
        expect(
            must_equal(self.binary.shape[1], ceil_div(self.columns, WORD_BITS)),
            f"the rows of tensor {self.binary} should hold {self.columns} bits",
        )

    def _runs(self) -> tuple[Array, Array]:
        """Returns the bits and the rows of each cluster, as arrays since there may be many."""
        bits, rows = known(self.table).astype(np.int64).T
        for wrong in np.flatnonzero((bits <= 0) | (bits > _MOST_PLANES) | (rows < 0))[:1]:
            raise ModelError(
                f"tensor {self.table} has a cluster of {rows[wrong]} rows in {bits[wrong]} bits"
            )
        planes = int((bits * rows).sum())
        expect(
            must_equal(planes, self.scales.size),
            f"the clusters have {planes} planes, but there is a scale for each in {self.scales}",
        )
        return bits, rows

    def clusters(self) -> Iterator[Cluster]:
        row = plane = 0
        for bits, rows in np.transpose(self._runs()).tolist():
            yield Cluster(row, rows, plane, bits)
            row, plane = row + rows, plane + rows * bits

    @property
    def rows(self) -> int:
        return int(self._runs()[1].sum())

    def planes_by_row(self) -> tuple[Array, Array]:
        """Returns each row's number of bit planes, and the index of its first plane."""
        bits = np.repeat(*self._runs())
        return bits, np.cumsum(bits) - bits

    def decode(self, scales: Array, binary: Array) -> Array:
        bits, firsts = self.planes_by_row()
        matrix = np.zeros((len(bits), self.columns), np.float32)
        for bit in range(bits.max(initial=0)):
            planes = firsts[bits > bit] + bit
            words = binary[planes].astype("<i4").view(np.uint8)
            signs = np.unpackbits(words, axis=1, count=self.columns, bitorder="little")
            scale = scales[planes, np.newaxis]
            matrix[bits > bit] += np.where(signs, scale, -scale)
        return matrix


@operator("BCQ_FULLY_CONNECTED", options="BCQFullyConnectedOptions")
class BcqFullyConnected(Activated):
    """W @ x + bias for a binary-coded W. The batch is the last axis of x and of the output.

    An infinite input counts as NaN, since planes of both signs may meet it.
    """

    x: Tensor
    scales: Tensor
    binary: Tensor
    bias: Tensor | None
    clusters: Tensor
    weights_hidden_size: int = 0

    signatures = (
        (DType.FLOAT32, DType.FLOAT32, DType.INT32, DType.FLOAT32, DType.INT32, DType.FLOAT32),
    )
    shape_inputs = ("clusters",)

    @property
    def matrix(self) -> BcqMatrix:
        return BcqMatrix(self.scales, self.binary, self.clusters, self.weights_hidden_size)

    def check(self) -> None:
        super().check()
        self.matrix.check()
        expect_rank(self.x, 2)
        expect_equal("the hidden size", self.x, self.x.shape[0], self.binary, self.matrix.columns)

    def infer(self) -> InferredShape:
        if self.bias is not None:
            expect_equal(
                "the row count", self.clusters, self.matrix.rows, self.bias, self.bias.size
            )
        return [self.matrix.rows, self.x.shape[1]]

    def macs(self) -> Dim:
        return self.output.shape[0] * self.x.size

    def evaluate(
        self, x: Array, scales: Array, binary: Array, bias: Array | None, _: Array
    ) -> Array:
        sums = self.matrix.decode(scales, binary).astype(np.float64) @ (x + (x - x))
        return self.activate(sums if bias is None else sums + bias.reshape(-1, 1))


@operator("BCQ_GATHER", options="BCQGatherOptions")
class BcqGather(Operator):
    """Rows (axis 0) or columns (axis 1) of a binary-coded matrix."""

    scales: Tensor
    binary: Tensor
    indices: Tensor
    clusters: Tensor
    input_hidden_size: int = 0
    axis: int = 0

    signatures = ((DType.FLOAT32, DType.INT32, INDEX_TYPES, DType.INT32, DType.FLOAT32),)
    shape_inputs = ("clusters",)

    @property
    def matrix(self) -> BcqMatrix:
        return BcqMatrix(self.scales, self.binary, self.clusters, self.input_hidden_size)

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.indices, self.binary)

    def check(self) -> None:
        self.matrix.check()
        expect(self.axis in (0, 1), f"option `axis` is {self.axis}, but must be 0 or 1")

    def infer(self) -> InferredShape:
        rows, columns = self.matrix.rows, self.matrix.columns
        return [rows, *self.indices.shape] if self.axis else [*self.indices.shape, columns]

    def evaluate(self, scales: Array, binary: Array, indices: Array, _: Array) -> Array:
        matrix = self.matrix.decode(scales, binary)
        length = matrix.shape[self.axis]
        if 0 in self.output.shape:
            return np.empty(self.output.static_shape, np.float32)
        for index in indices[(indices < 0) | (indices >= length)][:1]:
            raise self.fault.error(int(index), self.axis, length)
        return np.take(matrix, indices, self.axis)
