"""Deinterleaves many rows of a few classes, as in segmentation, so that each row has a lane."""

from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value
from roundel.lang.shuffles import pick_lanes
from roundel.lang.targets import Target

#: Deinterleaving the classes takes a number of shuffles that grows with their square.
_MAX_CLASSES = 8
#: A multiple of every target's lanes.
ROWS_TOGETHER = 16


def is_narrow(x: View, target: Target) -> bool:
    rows, classes = x.shape
    is_long = not isinstance(rows, int) or rows >= ROWS_TOGETHER
    has_few_classes = isinstance(classes, int) and 0 < classes <= _MAX_CLASSES
    return is_long and has_few_classes and target.has_fast_vectors


def load_classes(builder: KernelBuilder, x: View, row: Index, count: int) -> list[Value]:
    """Returns a vector for each class of `count` dense rows, which must be a power of two."""
    classes = require_static(x.shape[1])
    first, blocks = builder.pointer(x, [row]), blocks_of(count * classes, count)
    stored = [load_block(builder, x, first + block.start, block) for block in blocks]
    return [pick_lanes(stored, range(n, count * classes, classes)) for n in range(classes)]
