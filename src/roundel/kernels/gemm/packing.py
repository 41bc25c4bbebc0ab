"""Packs a GEMM's constant weights into panels, each as it is written into the program.

A panel holds the weights of one tile's channels, in the order that the microkernel reads them.
"""

from collections.abc import Iterator

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.gemm.microkernels.bfloat16 import array_to_bfloat16
from roundel.kernels.gemm.microkernels.narrow_weights import NarrowWeightsMicrokernel
from roundel.kernels.gemm.operands import GemmOperands, byte_offset
from roundel.kernels.gemm.panels import KLoop
from roundel.kernels.view import View, require_static
from roundel.lang import U16


def packed_panels(
    microkernel: Microkernel,
    operands: GemmOperands,
    k_loop: KLoop,
    groups: int,
    panel_channels: int,
    *,
    widened: bool,
) -> View:
    """Returns the weights as [group, one panel after another]. If `widened`, they are int16."""
    in_bfloat16, offset = microkernel.input_type == U16, None
    dtype = DType.INT16 if widened else DType(operands.filter_type.name)
    if in_bfloat16 or isinstance(microkernel, NarrowWeightsMicrokernel):
        dtype = DType.UINT16
    elif operands.in_float16:
        dtype = DType.FLOAT16
    elif microkernel.has_weight_offset:
        dtype, offset = DType.INT8, byte_offset(operands.filters, microkernel.min_weight)
    per_group = require_static(operands.weights.shape[-4]) // groups
    panels = [
        (first, min(panel_channels, per_group - first))
        for first in range(0, per_group, panel_channels)
    ]

    def pack(filters: Array) -> Array:
        if offset is None:
            filters = filters.astype(np.int16) if widened else filters
            filters = array_to_bfloat16(filters) if in_bfloat16 else filters
            return microkernel.pack(_split_into_steps(filters, k_loop))
        # The offset follows each step's weights, as one more block of channels.
        offsets = np.full((microkernel.blocks(len(filters))[0].lanes, filters[0].size), offset)
        parts = (
            _split_into_steps(part.astype(np.int8), k_loop)
            for part in (filters + np.int16(offset), offsets)
        )
        return np.hstack([microkernel.pack(part).reshape(part.shape[1], -1) for part in parts])

    def make() -> Iterator[Array]:
        filters = operands.transient_filters()
        for group in np.split(filters, groups):
            for first, count in panels:
                yield pack(group[first : first + count])
        drop_pages(filters)

    lanes = sum(
        block.lanes
        for _, count in panels
        for block in microkernel.with_offset(microkernel.blocks(count))
    )
    length = lanes * require_static(k_loop.steps) * k_loop.depth
    length //= microkernel.weights_per_element
    return View.dense(DeferredConstant("", dtype, (groups, length), make=make))


def _split_into_steps(filters: Array, k_loop: KLoop) -> Array:
    """Reshapes to [channel, step, depth], with zeros for what a short last step must ignore."""
    length = require_static(k_loop.run_length)
    runs = filters.reshape(len(filters), -1, length)
    if rest := length % k_loop.depth:
        whole = length - rest
        zeros = np.zeros((*runs.shape[:2], k_loop.depth - rest), runs.dtype)
        parts = [runs[..., :whole], zeros, runs[..., whole:]] if whole else [runs, zeros]
        runs = np.concatenate(parts, axis=2)
    return runs.reshape(len(filters), -1, k_loop.depth)
