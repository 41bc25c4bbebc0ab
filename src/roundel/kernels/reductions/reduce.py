"""Reduces some axes of a view, vectorizing along whichever axis is contiguous in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim, DType
from roundel.ir.dims import product, size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.channel_slices import (
    ChannelSlices,
    can_slice,
    first_slice,
    slice_count,
    slice_steps,
)
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views, views_in
from roundel.kernels.ragged_rows import sweep_blocks, sweep_row
from roundel.kernels.reductions.fold import Average, ReduceOp, Reducer, summation_chunks
from roundel.kernels.reductions.ordered import OrderedFold
from roundel.kernels.view import View, as_rows, merge_axes, require_static
from roundel.lang import I32, I64, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.shuffles import reduce_each
from roundel.lang.targets import Target
from roundel.lang.types import lanes_for

_SHORT_ROW_VECTORS = 8


def lanes_along(builder: KernelBuilder, view: View) -> int:
    """Returns the vector width to use along a view's last axis."""
    lanes, length = builder.isa.lanes if view.strides[-1] == 1 else 1, view.shape[-1]
    return min(lanes, lanes_for(max(length, 1))) if isinstance(length, int) else lanes


@dataclass(frozen=True)
class _Reduction(Kernel):
    #: The kept axes: the first input element of each output.
    firsts: View
    #: The reduced axes: all the input elements of the first output.
    span: View
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.firsts.shape[0]

    @property
    def hoists_addresses(self) -> bool:
        return True

    def _address(
        self, builder: KernelBuilder, first: Pointer, position: Sequence[Index]
    ) -> Pointer:
        for index, stride in zip(position, self.span.strides, strict=False):
            first += index * builder.size(stride)
        return first


def _split_axes(x: View, axes: Sequence[int], others: Sequence[View]) -> list[View]:
    """Returns `firsts` and `span`, followed by the views that have a value for each output."""
    firsts = x.transposed([axis for axis in range(x.rank) if axis not in axes])
    firsts, *others = as_rows([firsts, *(view.reshaped(firsts.shape) for view in others)])
    return [firsts, x.transposed(sorted(axes)), *others]


def _merged(span: View) -> View:
    (span,) = merge_axes([span])
    return span if span.rank else span.expanded(0)


def _without_ones(span: View) -> View:
    for axis in reversed(range(span.rank)):
        if span.shape[axis] == 1:
            span = span.at(0, axis)
    return span if span.rank else span.expanded(0)


@dataclass(frozen=True)
class Reduce(_Reduction):
    """Applies a `Reducer` over some axes. Its rows are the first of the kept axes."""

    reducer: Reducer

    @classmethod
    def of(cls, reducer: Reducer, x: View, axes: Sequence[int], epilogue: Epilogue) -> "Reduce":
        firsts, span, *others = _split_axes(x, axes, views_in((epilogue, reducer)))
        reshaped = iter(others)
        return cls(firsts, span, *map_views((epilogue, reducer), lambda _: next(reshaped)))

    def emit(self, builder: KernelBuilder) -> None:
        is_arithmetic = self.reducer.fold in (ReduceOp.SUM, ReduceOp.PRODUCT)
        ordered = builder.strict and self.span.element.is_float and is_arithmetic
        # Strict order follows the axes as they are, since merging them depends on the layout.
        span = _without_ones(self.span) if ordered else _merged(self.span)
        replace(self, span=span)._emit(builder, ordered)

    def _emit(self, builder: KernelBuilder, ordered: bool) -> None:
        *outer, width = self.firsts.shape
        # Vectors run along whichever axis has neighbours in memory: a kept one or a folded one.
        along_kept = self.span.strides[-1] != 1 or (self.firsts.strides[-1] == 1 and width != 1)
        along_kept = along_kept and self.epilogue.output.strides[-1] == 1
        side_by_side = not (along_kept or ordered) and self._has_short_rows(builder)
        lanes = builder.isa.lanes if along_kept or side_by_side else 1
        count = builder.size(product(self.span.shape))
        views = views_in((self.firsts, self.epilogue, self.reducer))
        with builder.nest(outer, ranged=True) as position:
            tiles = sweep_blocks(builder, builder.size(width), lanes, views)
            if side_by_side:
                tiles = (
                    (column, [ChannelBlock.of(size)])
                    for column, size in builder.sweep(0, builder.size(width), lanes)
                )
            for column, blocks in tiles:
                origin = [*position, column]
                if ordered:
                    accumulators = self._fold_in_order(builder, origin, blocks, along_kept)
                elif along_kept and self._has_narrow_lines(builder):
                    accumulators = [self._fold_narrow_lines(builder, origin)]
                elif along_kept:
                    accumulators = self._fold_vectors(builder, origin, blocks)
                elif side_by_side:
                    accumulators = [self._fold_rows(builder, origin, blocks[0].length)]
                else:
                    accumulators = [self._fold_span(builder, origin)]
                results = (self.reducer.finish(accumulator, count) for accumulator in accumulators)
                vectors = [OutputVector((), *both) for both in zip(blocks, results, strict=True)]
                EpilogueWriter(builder, self.epilogue, origin).write(vectors)

    def _has_short_rows(self, builder: KernelBuilder) -> bool:
        """Whether the horizontal reduction at the end of each row would take much of the time."""
        length = self.span.shape[-1]
        return (
            builder.target.has_fast_vectors
            and self.span.strides == (1,)
            and self.epilogue.output.strides[-1] == 1
            and isinstance(length, int)
            and 1 < length <= _SHORT_ROW_VECTORS * builder.isa.lanes
            and not (self.reducer.wide_total or self.span.element.bits == 64)
        )

    def _unrolling(self, builder: KernelBuilder, accumulators: int = 1) -> int:
        """Returns how many terms to combine as a tree, which hides the latency of each step.

        A float sum takes them one by one, so that its order is the same in every kind of tile.
        """
        may_reorder = self._is_extreme or not self.span.element.is_float
        return max(4 // accumulators, 1) if may_reorder and builder.target.has_fast_vectors else 1

    @property
    def _is_extreme(self) -> bool:
        return self.reducer.fold in (ReduceOp.MAX, ReduceOp.MIN)

    def _has_narrow_lines(self, builder: KernelBuilder) -> bool:
        """Whether an extreme's inputs are one run, with a few terms of each output in a vector."""
        width, lanes = self.firsts.shape[-1], builder.isa.lanes
        is_narrow = isinstance(width, int) and 1 < width < lanes and lanes % width == 0
        is_one_run = self.span.strides == (width,) and self.firsts.strides[-1] == 1
        return self._is_extreme and is_narrow and is_one_run and not views_in(self.reducer)

    def _fold_narrow_lines(self, builder: KernelBuilder, origin: Sequence[Index]) -> Value:
        """Folds the run in whole vectors, and then the lanes that belong to the same output."""
        fold, lanes = self.reducer.fold, builder.isa.lanes
        width, first = require_static(self.firsts.shape[-1]), builder.pointer(self.firsts, origin)
        (total,) = self._accumulators(builder, [lanes])
        length, vectors = builder.size(self.span.shape[0] * width), self._unrolling(builder)
        for index, count in builder.sweep(0, length, vectors * lanes, lanes, width):
            blocks = blocks_of(count, lanes, min_lanes=lanes)
            terms = [
                self._term(builder, self.firsts, first + index + b.start, b, {}) for b in blocks
            ]
            total.value = fold.combine(total.value, fold.pairwise(terms))
        return fold.across_lanes(total.value, width)

    def _operands(
        self, builder: KernelBuilder, origin: Sequence[Index], block: ChannelBlock
    ) -> dict[View, Value]:
        position = [*origin[:-1], origin[-1] + block.start]
        return {
            view: load_block(builder, view, builder.pointer(view, position), block)
            for view in views_in(self.reducer)
        }

    def _fold_vectors(
        self, builder: KernelBuilder, origin: Sequence[Index], blocks: Sequence[ChannelBlock]
    ) -> list[Value]:
        fold = self.reducer.fold
        accumulators = self._totals(builder, [block.lanes for block in blocks])
        operands = [self._operands(builder, origin, block) for block in blocks]
        step, spacing = builder.size(self.span.strides[-1]), builder.size(self.firsts.strides[-1])
        for first, length, partial in self._chunks(builder, origin, accumulators, 1):
            for index, count in builder.sweep(0, length, self._unrolling(builder, len(blocks))):
                lines = [first + (index + n) * step for n in range(count)]
                for accumulator, block, block_operands in zip(
                    partial, blocks, operands, strict=True
                ):
                    loaded = (
                        load_block(builder, self.firsts, line + block.start * spacing, block)
                        for line in lines
                    )
                    term = fold.pairwise(
                        [
                            self.reducer.term_of(builder, self.span, x, block_operands)
                            for x in loaded
                        ]
                    )
                    accumulator.value = fold.combine(accumulator.value, term)
        return [accumulator.value for accumulator in accumulators]

    def _fold_span(self, builder: KernelBuilder, origin: Sequence[Index]) -> Value:
        fold, lanes = self.reducer.fold, lanes_along(builder, self.span)
        accumulators = self._totals(builder, [lanes])
        operands = self._operands(builder, origin, ChannelBlock.of(1))
        step = builder.size(self.span.strides[-1])
        for first, length, (accumulator,) in self._chunks(builder, origin, accumulators, lanes):
            for index, count, limit in sweep_row(builder, length, lanes, self._unrolling(builder)):
                terms = [
                    self._term(builder, self.span, first + index * step + start, block, operands)
                    for start in range(0, count, lanes)
                    for block in [ChannelBlock(0, min(count - start, lanes), lanes, limit)]
                ]
                accumulator.value = fold.combine(accumulator.value, fold.pairwise(terms))
        return fold.across_lanes(accumulators[0].value)

    def _term(
        self,
        builder: KernelBuilder,
        view: View,
        first: Pointer,
        block: ChannelBlock,
        operands: Mapping[View, Value],
    ) -> Value:
        """Returns the terms of one vector of a row, with the identity in any spare lanes."""
        loaded = load_block(builder, view, first, block)
        term = self.reducer.term_of(builder, self.span, loaded, operands)
        return self.reducer.fold.masked(term, block.length, block.limit)

    def _fold_rows(self, builder: KernelBuilder, origin: Sequence[Index], rows: int) -> Value:
        """Reduces several rows in `_fold_span`'s order, but with shared horizontal shuffles."""
        fold, lanes = self.reducer.fold, lanes_along(builder, self.span)
        accumulators = self._accumulators(builder, [lanes] * rows)
        operands = [self._operands(builder, origin, ChannelBlock(n, 1, 1)) for n in range(rows)]
        first, spacing = builder.pointer(self.firsts, origin), self.firsts.strides[-1]
        for index, count in builder.sweep(0, builder.size(self.span.shape[0]), lanes):
            address, block = builder.offsets_from(first + index), ChannelBlock(0, count, lanes)
            for row, accumulator in enumerate(accumulators):
                term = self._term(builder, self.span, address(row * spacing), block, operands[row])
                accumulator.value = fold.combine(accumulator.value, term)
        return reduce_each([accumulator.value for accumulator in accumulators], fold.combine)

    def _fold_in_order(
        self,
        builder: KernelBuilder,
        origin: Sequence[Index],
        blocks: Sequence[ChannelBlock],
        along_kept: bool,
    ) -> list[Value]:
        operands = [self._operands(builder, origin, block) for block in blocks]
        spacing = builder.size(self.firsts.strides[-1])

        def terms(first: Pointer, count: int) -> list[Value]:
            if count > 1:
                loaded = [first.load(count)]
            else:
                loaded = [
                    load_block(builder, self.firsts, first + b.start * spacing, b) for b in blocks
                ]
            pairs = zip(loaded, operands, strict=True)
            return [self.reducer.term_of(builder, self.span, *pair) for pair in pairs]

        def fold_from(axis: int, first: Pointer) -> list[Value]:
            step, is_last = builder.size(self.span.strides[axis]), axis == self.span.rank - 1

            def along_axis(index: Index, count: int) -> list[Value]:
                address = first + index * step
                return terms(address, count) if is_last else fold_from(axis + 1, address)

            is_contiguous = is_last and not along_kept and self.span.strides[-1] == 1
            lanes = builder.isa.lanes if is_contiguous else 1
            fold = OrderedFold(
                builder, self.reducer.fold, along_axis, [b.lanes for b in blocks], lanes
            )
            return fold.over(builder.size(self.span.shape[axis]))

        return fold_from(0, builder.pointer(self.firsts, origin))

    def _accumulators(self, builder: KernelBuilder, lanes: Sequence[int]) -> list[Variable]:
        return [builder.variable(self.reducer.start(builder, self.span, count)) for count in lanes]

    def _totals(self, builder: KernelBuilder, lanes: Sequence[int]) -> list[Variable]:
        reducer = replace(self.reducer, wide=self.reducer.wide or self.reducer.wide_total)
        return [builder.variable(reducer.start(builder, self.span, count)) for count in lanes]

    def _chunks(
        self,
        builder: KernelBuilder,
        origin: Sequence[Index],
        accumulators: Sequence[Variable],
        lanes: int,
    ) -> Iterator[tuple[Pointer, Index, list[Variable]]]:
        """Yields chunks of the last reduced axis, each with fresh partial accumulators."""
        *outer, width = self.span.shape
        first = builder.pointer(self.firsts, origin)
        with builder.nest(outer) as position:
            for start, length in summation_chunks(builder, builder.size(width), lanes):
                partial = self._accumulators(
                    builder, [accumulator.value.lanes for accumulator in accumulators]
                )
                yield self._address(builder, first, [*position, start]), length, partial
                for accumulator, part in zip(accumulators, partial, strict=True):
                    total = accumulator.value
                    accumulator.value = self.reducer.fold.combine(total, part.value.to(total.type))


def reduced(
    target: Target, reducer: Reducer, x: View, axes: Sequence[int], epilogue: Epilogue
) -> list[Kernel]:
    """Returns a reduction's kernels.

    With threads, a global pool first sums each image row, so that a thread reads what it wrote.
    For the same reason, a small, deep image is divided by its channels.
    """
    is_image = x.rank == 4 and size_hint(x.shape[0]) == 1 and sorted(axes) == [1, 2]
    is_sum = reducer == Reducer(ReduceOp.SUM) and x.dtype is not DType.INT64
    is_mean = reducer == Reducer(ReduceOp.SUM, average=Average.REAL) and x.dtype is DType.FLOAT32
    is_ordered = target.options.strict and x.element.is_float
    if target.options.threads == 1 or is_ordered or not (is_image and (is_sum or is_mean)):
        return [Reduce.of(reducer, x, axes, epilogue)]
    if can_slice(epilogue, count := slice_count(x.shape)):
        first = Reduce.of(reducer, first_slice(x), axes, first_slice(epilogue))
        if sliced := ChannelSlices.of(first, count, slice_steps((x, epilogue))):
            return [sliced]
    batch, height, _, channels = x.shape
    dtype = DType.FLOAT32 if x.element.is_float else DType.INT32
    by_row = View.scratch(dtype, (batch, height, channels))
    return [Reduce.of(reducer, x, [2], Epilogue(by_row)), Reduce.of(reducer, by_row, [1], epilogue)]


@dataclass(frozen=True)
class RescaledProduct(_Reduction):
    """A product of quantized values, in order, that is rounded to 32 bits at each factor."""

    zero_point: int
    mantissa: int
    shift: int
    limit: int

    @classmethod
    def of(
        cls, x: View, axes: Sequence[int], epilogue: Epilogue, *numbers: int
    ) -> "RescaledProduct":
        firsts, span, *others = _split_axes(x, axes, views_in(epilogue))
        return cls(firsts, _merged(span), epilogue.rearranged(lambda _: others), *numbers)

    def emit(self, builder: KernelBuilder) -> None:
        one = ChannelBlock.of(1)
        with builder.nest(self.firsts.shape, ranged=True) as origin:
            first = builder.pointer(self.firsts, origin)
            running = builder.variable(builder.constant(I64, 0))
            with builder.nest(self.span.shape) as position:
                loaded = load_block(
                    builder, self.span, self._address(builder, first, position), one
                )
                factor = (loaded - self.zero_point).to(I64)
                is_first = builder.index(sum(position)).equals(0)
                running.value = select(is_first, factor, self._rescaled(running.value * factor))
            # Far enough out to saturate, with room left for a zero point.
            steps = minimum(maximum(self._rescaled(running.value), -(2**30)), 2**30).to(I32)
            EpilogueWriter(builder, self.epilogue, origin).write([OutputVector((), one, steps)])

    def _rescaled(self, x: Value) -> Value:
        product = minimum(maximum(x, -self.limit), self.limit) * self.mantissa
        scaled = (product + (1 << (self.shift - 1))) >> self.shift
        return minimum(maximum(scaled, -I32.limits[1]), I32.limits[1])
