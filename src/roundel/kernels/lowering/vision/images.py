"""Lowers batched NMS, the pooling of regions, interpolation at arbitrary points and overlap-add."""

from roundel.ir.dims import product
from roundel.kernels.control import Action, Failing
from roundel.kernels.images.interpolate import InterpolatePoints
from roundel.kernels.images.overlap_add import AddBlocks
from roundel.kernels.images.regions import AlignRegions, MaxOfRegions
from roundel.kernels.indexing.batched_nms import SelectForEachClass
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view
from roundel.kernels.lowering.tensor.indexing import flat_indices
from roundel.ops.vision.batched_nms import BatchedNms, BatchedNmsBase, PaddedNms
from roundel.ops.vision.interpolate import Interpolate
from roundel.ops.vision.overlap_add import OverlapAdd
from roundel.ops.vision.regions import RoiAlign, RoiMax


@lowers(BatchedNms, PaddedNms)
def batched_nms(op: BatchedNmsBase, context: LoweringContext) -> list[Action]:
    chosen, count = context.view(op.output), context.view(op.length or op.outputs[1])
    if op.capacity() == 0:
        return copy_view(count.stored_constant(0), count)
    boxes, scores, limit, overlap, floor = map(context.view, op.node.operands)
    lanes = context.target.isa.lanes
    scratch = SelectForEachClass.scratch_for(boxes.shape[1], op.most_per_class, lanes)
    kernel = SelectForEachClass(boxes, scores, limit, overlap, floor, chosen, count, *scratch)
    return [kernel] if op.length else [*copy_view(chosen.stored_constant(0), chosen), kernel]


@lowers(RoiAlign, RoiMax)
def pool_regions(op: RoiAlign | RoiMax, context: LoweringContext) -> list[Action]:
    x, output, given = context.view(op.x), context.view(op.output), context.view(op.images)
    images, actions = flat_indices(given.expanded(1), x.shape[:1], 0, op.image_fault)
    if isinstance(op, RoiMax):
        spans = context.view(op.rows), context.view(op.columns)
        return [*actions, MaxOfRegions(x, images, output, *spans)]
    kernel = AlignRegions(x, images, output, context.view(op.boxes), op.samples, op.takes_max)
    return [*actions, kernel if op.samples else Failing(kernel, op.box_fault)]


@lowers(Interpolate)
def interpolate(op: Interpolate, context: LoweringContext) -> list[Action]:
    return [InterpolatePoints(*map(context.view, (op.x, op.taps, op.weights, op.output)))]


@lowers(OverlapAdd)
def overlap_add(op: OverlapAdd, context: LoweringContext) -> list[Action]:
    x, output = context.view(op.x), context.view(op.output)
    steps = zip((*op.strides, *op.dilations), 2 * output.strides[1:], strict=True)
    sums = output.restrided(x.shape, [output.strides[0], *(step * pitch for step, pitch in steps)])
    return [AddBlocks(x, sums, product(output.shape[1:]))]
