"""Reduce: folding some axes of a view into one value each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim, DType
from roundel.ir.dims import is_static, product
from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.gemm.microkernels.base import Block, blocks_of
from roundel.kernels.kernel import Frame, Kernel, map_views, views_in
from roundel.kernels.reductions.fold import Average, Fold, Folding, stretches
from roundel.kernels.reductions.ordered import OrderedFold
from roundel.kernels.view import View, as_rows, merge_axes
from roundel.lang import I32, I64, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.targets import Target
from roundel.lang.types import lanes_for


def lanes_along(frame: Frame, view: View) -> int:
    """The lanes of the vectors that run along a view's last axis."""
    lanes, length = frame.target.lanes if view.strides[-1] == 1 else 1, view.shape[-1]
    return min(lanes, lanes_for(max(length, 1))) if isinstance(length, int) else lanes


@dataclass(frozen=True)
class _Reduction(Kernel):
    #: The first element of what goes into each output.
    firsts: View
    #: All that goes into the first output.
    span: View
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.firsts.shape[0]

    def _address(self, frame: Frame, first: Pointer, position: Sequence[Index]) -> Pointer:
        for index, stride in zip(position, self.span.strides, strict=False):
            first += index * frame.size(stride)
        return first


def _arranged(x: View, axes: Sequence[int], others: Sequence[View]) -> list[View]:
    """The firsts and the span, then the views that have a value for each output."""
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
    folding: Folding

    @classmethod
    def of(cls, folding: Folding, x: View, axes: Sequence[int], epilogue: Epilogue) -> "Reduce":
        views = iter(_arranged(x, axes, views_in((epilogue, folding))))
        return cls(next(views), next(views), *map_views((epilogue, folding), lambda _: next(views)))

    def emit(self, frame: Frame) -> None:
        # Strict order follows the axes as they are, since merging them depends on the layout.
        rounds = self.span.element.is_float and self.folding.fold in (Fold.SUM, Fold.PRODUCT)
        ordered = frame.strict and rounds
        replace(self, span=(_without_ones if ordered else _merged)(self.span))._emit(frame, ordered)

    def _emit(self, frame: Frame, ordered: bool) -> None:
        *outer, width = self.firsts.shape
        # Vectors run along whichever axis has neighbours in memory: a kept one or a folded one.
        along_kept = self.span.strides[-1] != 1 or (self.firsts.strides[-1] == 1 and width != 1)
        along_kept = along_kept and self.epilogue.output.strides[-1] == 1
        lanes = frame.target.lanes if along_kept else 1
        count = frame.size(product(self.span.shape))
        with frame.nest(outer, ranged=True) as position:
            for column, length in frame.sweep_vectors(width, lanes):
                origin = [*position, column]
                blocks = blocks_of(length, lanes)
                if ordered:
                    totals = self._fold_in_order(frame, origin, blocks, along_kept)
                elif along_kept:
                    totals = self._fold_vectors(frame, origin, blocks)
                else:
                    totals = [self._fold_span(frame, origin)]
                results = (self.folding.finish(total, count) for total in totals)
                pieces = [Piece((), *both) for both in zip(blocks, results, strict=True)]
                Writer(frame, self.epilogue, origin).write(pieces)

    def _operands(self, frame: Frame, origin: Sequence[Index], block: Block) -> dict[View, Value]:
        position = [*origin[:-1], origin[-1] + block.start]
        return {
            view: load_block(frame, view, frame.pointer(view, position), block)
            for view in views_in(self.folding)
        }

    def _fold_vectors(
        self, frame: Frame, origin: Sequence[Index], blocks: Sequence[Block]
    ) -> list[Value]:
        totals = self._totals(frame, [block.lanes for block in blocks])
        operands = [self._operands(frame, origin, block) for block in blocks]
        step, spacing = frame.size(self.span.strides[-1]), frame.size(self.firsts.strides[-1])
        for first, length, partial in self._stretches(frame, origin, totals, 1):
            with frame.loop(0, length) as index:
                line = first + index * step
                for total, block, given in zip(partial, blocks, operands, strict=True):
                    loaded = load_block(frame, self.firsts, line + block.start * spacing, block)
                    term = self.folding.term_of(frame, self.span, loaded, given)
                    total.value = self.folding.fold.combine(total.value, term)
        return [total.value for total in totals]

    def _fold_span(self, frame: Frame, origin: Sequence[Index]) -> Value:
        fold, lanes = self.folding.fold, lanes_along(frame, self.span)
        totals = self._totals(frame, [lanes])
        operands = self._operands(frame, origin, Block.of(1))
        step = frame.size(self.span.strides[-1])
        for first, length, (total,) in self._stretches(frame, origin, totals, lanes):
            for index, count in frame.sweep(0, length, lanes):
                loaded = load_block(frame, self.span, first + index * step, Block(0, count, lanes))
                term = self.folding.term_of(frame, self.span, loaded, operands)
                total.value = fold.combine(total.value, fold.masked(term, count))
        return fold.across_lanes(totals[0].value)

    def _fold_in_order(
        self, frame: Frame, origin: Sequence[Index], blocks: Sequence[Block], along_kept: bool
    ) -> list[Value]:
        operands = [self._operands(frame, origin, block) for block in blocks]
        spacing = frame.size(self.firsts.strides[-1])

        def terms(first: Pointer, count: int) -> list[Value]:
            if count > 1:
                loaded = [first.load(count)]
            else:
                loaded = [
                    load_block(frame, self.firsts, first + b.start * spacing, b) for b in blocks
                ]
            pairs = zip(loaded, operands, strict=True)
            return [self.folding.term_of(frame, self.span, *pair) for pair in pairs]

        def fold_from(axis: int, first: Pointer) -> list[Value]:
            step, is_last = frame.size(self.span.strides[axis]), axis == self.span.rank - 1

            def along_axis(index: Index, count: int) -> list[Value]:
                address = first + index * step
                return terms(address, count) if is_last else fold_from(axis + 1, address)

            is_contiguous = is_last and not along_kept and self.span.strides[-1] == 1
            lanes = frame.target.lanes if is_contiguous else 1
            fold = OrderedFold(
                frame, self.folding.fold, along_axis, [b.lanes for b in blocks], lanes
            )
            return fold.over(frame.size(self.span.shape[axis]))

        return fold_from(0, frame.pointer(self.firsts, origin))

    def _totals(self, frame: Frame, lanes: Sequence[int]) -> list[Variable]:
        return [frame.variable(self.folding.start(frame, self.span, count)) for count in lanes]

    def _stretches(
        self, frame: Frame, origin: Sequence[Index], totals: Sequence[Variable], lanes: int
    ) -> Iterator[tuple[Pointer, Index, list[Variable]]]:
        """Yields stretches of the span's last axis, each with fresh totals to fold into."""
        *outer, width = self.span.shape
        first = frame.pointer(self.firsts, origin)
        with frame.nest(outer) as position:
            for start, length in stretches(frame, frame.size(width), lanes):
                partial = self._totals(frame, [total.value.lanes for total in totals])
                yield self._address(frame, first, [*position, start]), length, partial
                for total, part in zip(totals, partial, strict=True):
                    total.value = self.folding.fold.combine(total.value, part.value)


def reduced(
    target: Target, folding: Folding, x: View, axes: Sequence[int], epilogue: Epilogue
) -> list[Kernel]:
    """Threads sum an image by its rows first, so that each reads only those that it has written."""
    is_image = x.rank == 4 and x.shape[0] == 1 and sorted(axes) == [1, 2]
    is_sum = folding == Folding(Fold.SUM) and x.dtype is not DType.INT64
    is_mean = folding == Folding(Fold.SUM, average=Average.REAL) and x.dtype is DType.FLOAT32
    is_ordered = target.strict and x.element.is_float
    if (
        target.threads == 1
        or is_ordered
        or not (is_image and is_static(x.shape) and (is_sum or is_mean))
    ):
        return [Reduce.of(folding, x, axes, epilogue)]
    _, height, _, channels = x.shape
    by_row = View.scratch(DType.FLOAT32 if x.element.is_float else DType.INT32, (height, channels))
    return [Reduce.of(folding, x, [2], Epilogue(by_row)), Reduce.of(folding, by_row, [0], epilogue)]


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
        firsts, span, *others = _arranged(x, axes, views_in(epilogue))
        return cls(firsts, _merged(span), epilogue.rearranged(lambda _: others), *numbers)

    def emit(self, frame: Frame) -> None:
        one = Block.of(1)
        with frame.nest(self.firsts.shape, ranged=True) as origin:
            first = frame.pointer(self.firsts, origin)
            running = frame.variable(frame.constant(I64, 0))
            with frame.nest(self.span.shape) as position:
                loaded = load_block(frame, self.span, self._address(frame, first, position), one)
                factor = (loaded - self.zero_point).to(I64)
                is_first = frame.index(sum(position)).equals(0)
                running.value = select(is_first, factor, self._rescaled(running.value * factor))
            # Far enough out to saturate, with room left for a zero point.
            steps = minimum(maximum(self._rescaled(running.value), -(2**30)), 2**30).to(I32)
            Writer(frame, self.epilogue, origin).write([Piece((), one, steps)])

    def _rescaled(self, x: Value) -> Value:
        product = minimum(maximum(x, -self.limit), self.limit) * self.mantissa
        scaled = (product + (1 << self.shift - 1)) >> self.shift
        return minimum(maximum(scaled, -I32.limits[1]), I32.limits[1])
