"""Computes several elementwise expressions in one loop, sharing their common subexpressions."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, load_block
from roundel.kernels.expression import Expression, Result, compute_all
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views, views_in
from roundel.kernels.view import View, as_rows
from roundel.lang import Index, Value


@dataclass(frozen=True)
class JointMap(Kernel):
    """A `Map` with several outputs.

    At each position it loads every operand before it stores, so an output may also be an input.
    Strides may be -1. An integer that is too wide for its output wraps.
    """

    epilogues: tuple[Epilogue, ...]

    @property
    def rows(self) -> Dim:
        return self.epilogues[0].output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        *outer, width = self.epilogues[0].output.shape
        is_contiguous = all(epilogue.output.strides[-1] in (1, -1) for epilogue in self.epilogues)
        lanes = builder.isa.lanes if is_contiguous else 1
        with builder.nest(outer, ranged=True) as position:
            for column, length in builder.sweep(0, builder.size(width), lanes):
                self._emit_block(builder, [*position, column], *blocks_of(length, lanes))

    def _emit_block(
        self, builder: KernelBuilder, origin: Sequence[Index], block: ChannelBlock
    ) -> None:
        loaded: dict[View, Value] = {}

        def leaf(view: View | Result) -> Value:
            assert isinstance(view, View)
            if view not in loaded:
                loaded[view] = _load(builder, view, origin, block)
            return loaded[view]

        expressions = [epilogue.expression for epilogue in self.epilogues]
        values = compute_all(expressions, builder.isa, leaf)
        for epilogue, value in zip(self.epilogues, values, strict=True):
            output = epilogue.output
            address = builder.pointer(output, origin)
            stored = (value + output.stored_offset).to(output.element)
            if output.strides[-1] == -1:
                address, stored = address + (1 - block.length), _reversed(stored, block)
            address.store(stored, block.length)


def _reversed(vector: Value, block: ChannelBlock) -> Value:
    return vector.shuffle([*reversed(range(block.length)), *range(block.length, block.lanes)])


def _load(
    builder: KernelBuilder, view: View, origin: Sequence[Index], block: ChannelBlock
) -> Value:
    address = builder.pointer(view, origin)
    if view.strides[-1] != -1:
        return load_block(builder, view, address, block)
    forward = view.restrided([block.length], [1])
    return _reversed(load_block(builder, forward, address + (1 - block.length), block), block)


def assign(*assignments: tuple[View, Expression]) -> list[Kernel]:
    """Returns the kernel that sets outputs of one shape to their expressions, or none if empty."""
    if 0 in assignments[0][0].shape:
        return []
    epilogues = tuple(Epilogue.of(*assignment) for assignment in assignments)
    distinct = list(dict.fromkeys(views_in(epilogues)))
    merged = dict(zip(distinct, as_rows(distinct), strict=True))
    return [JointMap(map_views(epilogues, merged.__getitem__))]
