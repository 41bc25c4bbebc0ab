"""Declares the operators that move blocks of pixels to and from the channel or batch axis."""

from math import prod

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import expect, expect_positive, expect_rank, known_list
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, Support, Versions
from roundel.ops.core.value import Gradients, Value
from roundel.ops.tensor.base import DATA, INDEX, UnaryDataMovement, each_type, subarray, zero_of
from roundel.ops.tensor.pad import known_pairs, static_pairs


def _divided(length: Dim, by: int, axis: int, x: Tensor) -> Dim:
    if not must_equal(length % by, 0):
        raise ModelError(
            f"axis {axis} of tensor {x} comes to {length} entries, which is no multiple of {by}"
        )
    return length // by


class _DepthBlocks(UnaryDataMovement):
    block_size: int = 1

    signatures = each_type(DATA, DATA)
    rescales = True
    quantized_forms = Forms.INT8 | Forms.ONE

    def check(self) -> None:
        super().check()
        expect_rank(self.x, 4)
        expect_positive(block_size=self.block_size)

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)


@operator("SPACE_TO_DEPTH", options="SpaceToDepthOptions")
class SpaceToDepth(_DepthBlocks):
    """Each square of pixels becomes one pixel, with their channels in row-major order."""

    litert = Support("float32 8 u8 int32 int64")
    tflite_micro = Support("float32 8")
    tflite_versions = Versions(int8=2)

    def infer(self) -> InferredShape:
        shape, side = self.x.shape, self.block_size
        height, width = (_divided(shape[axis], side, axis, self.x) for axis in (1, 2))
        return [shape[0], height, width, shape[3] * side**2]

    def arrange(self, x: Array) -> Array:
        batch, height, width, _ = shape = self.output.static_shape
        blocks = x.reshape(batch, height, self.block_size, width, -1)
        return blocks.swapaxes(2, 3).reshape(shape)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g.apply("DEPTH_TO_SPACE", block_size=self.block_size)]


@operator("DEPTH_TO_SPACE", options="DepthToSpaceOptions")
class DepthToSpace(_DepthBlocks):
    """The inverse of SPACE_TO_DEPTH."""

    litert = Support("float32 8 u8 int32 int64")
    tflite_micro = Support("float32 8")
    tflite_versions = Versions(int8=2)

    def infer(self) -> InferredShape:
        (batch, height, width, depth), side = self.x.shape, self.block_size
        return [batch, height * side, width * side, _divided(depth, side**2, 3, self.x)]

    def arrange(self, x: Array) -> Array:
        blocks = x.reshape(*x.shape[:3], self.block_size, -1)
        return blocks.swapaxes(2, 3).reshape(self.output.static_shape)

    def vjp(self, g: Value, y: Value, x: Value) -> Gradients:
        return [g.apply("SPACE_TO_DEPTH", block_size=self.block_size)]


class BatchBlocks(UnaryDataMovement):
    """The base of the space-batch operators. `block_shape` covers the axes after the first."""

    block_shape: Tensor
    edges: Tensor

    signatures = each_type(DATA, INDEX, INDEX, DATA)
    shape_inputs = ("block_shape", "edges")
    rescales = True
    quantized_forms = Forms.INT8 | Forms.ONE

    @property
    def block(self) -> list[int]:
        expect(
            self.block_shape.rank == 1 and must_be_at_most(self.block_shape.size, self.x.rank - 1),
            f"tensor {self.block_shape} should hold a number for each spatial axis of {self.x}",
        )
        block = known_list(self.block_shape)
        expect(min(block, default=1) > 0, f"tensor {self.block_shape} must hold positive numbers")
        return block

    @property
    def pads(self) -> list[tuple[Dim, Dim]]:
        """The amounts that are padded or cropped, for every axis."""
        spatial = known_pairs(self.edges, len(self.block), self.x)
        return [(0, 0), *spatial, *[(0, 0)] * (self.x.rank - 1 - len(spatial))]

    @property
    def interleaving(self) -> list[int]:
        """The transposition from [*block, batch, *grid, ...] to [batch, grid 0, block 0, ...]."""
        count = len(self.block)
        pairs = (axis for n in range(count) for axis in (count + 1 + n, n))
        return [count, *pairs, *range(2 * count + 1, count + self.x.rank)]


@operator("SPACE_TO_BATCH_ND", options="SpaceToBatchNDOptions")
class SpaceToBatch(BatchBlocks):
    """Pads with zeros, then makes a batch entry of the pixels at each place within the blocks."""

    litert = Support("any", ranks=(3, 4))
    tflite_micro = Support("float32 8", ranks=(3, 4))

    def check(self) -> None:
        super().check()
        zero_of(self.output)

    def infer(self) -> InferredShape:
        block, shape = self.block, self.x.shape
        grid = [
            _divided(shape[axis] + sum(self.pads[axis]), side, axis, self.x)
            for axis, side in enumerate(block, 1)
        ]
        return [shape[0] * prod(block), *grid, *shape[len(block) + 1 :]]

    def arrange(self, x: Array, *_: Array) -> Array:
        padded = np.pad(x, static_pairs(self.pads), constant_values=zero_of(self.output))
        result = np.empty(self.output.static_shape, x.dtype)
        blocks = result.reshape(*self.block, len(x), *result.shape[1:]).transpose(self.interleaving)
        blocks[...] = padded.reshape(blocks.shape)
        return result

    def vjp(self, g: Value, y: Value, x: Value, *others: Value) -> Gradients:
        return [g.apply("BATCH_TO_SPACE_ND", *others)]


@operator("BATCH_TO_SPACE_ND", options="BatchToSpaceNDOptions")
class BatchToSpace(BatchBlocks):
    """The inverse of SPACE_TO_BATCH_ND, which crops where that pads."""

    litert = Support("any", ranks=(3, 4))
    tflite_micro = Support("float32 8", ranks=(3, 4))

    def infer(self) -> InferredShape:
        block, shape = self.block, self.x.shape
        lengths: list[Dim] = []
        for axis, side in enumerate(block, 1):
            length = shape[axis] * side - sum(self.pads[axis])
            expect(
                must_be_at_most(0, length),
                f"tensor {self.edges} crops more than there is of axis {axis}",
            )
            lengths.append(length)
        return [_divided(shape[0], prod(block), 0, self.x), *lengths, *shape[len(block) + 1 :]]

    def arrange(self, x: Array, *_: Array) -> Array:
        shape, pads = self.output.static_shape, static_pairs(self.pads)
        blocks = x.reshape(*self.block, shape[0], *x.shape[1:]).transpose(self.interleaving)
        whole = blocks.reshape([n + sum(ends) for n, ends in zip(shape, pads, strict=True)])
        return subarray(whole, (before for before, _ in pads), shape)

    def vjp(self, g: Value, y: Value, x: Value, *others: Value) -> Gradients:
        return [g.apply("SPACE_TO_BATCH_ND", *others)]
