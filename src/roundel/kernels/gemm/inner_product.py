"""Implements a float GEMM by Winograd's inner product, for CPUs with adders beside their FMA units.

Two products cost one multiply and two additions, since

    x0 * w0 + x1 * w1  ==  (x0 + w1) * (x1 + w0)  -  x0 * x1  -  w0 * w1

and the last two terms are summed only once for each pixel and for each channel. Of every three K
steps, two are such a pair and one is plain. That keeps both kinds of unit busy, and so gives three
multiply-adds in the time of two.

The sums x + w round well only if both are of one size. So the weights are scaled when compiling
(see `balanced_weights`), and each pixel's window is scaled as it is packed for a band. All scales
are powers of two, which round nothing. A band with inputs that cannot be scaled, such as
infinities, takes only plain steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.gemm.balanced_weights import scale_for
from roundel.kernels.gemm.conv_gemm import ConvGemm
from roundel.kernels.gemm.microkernels.base import ChannelBlock, Microkernel, blocks_of
from roundel.kernels.gemm.panels import KLoop, PackedWeights, Panel
from roundel.kernels.images.window import Band
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, Index, Pointer, Value, Variable, select
from roundel.lang.shuffles import pick_lanes, reduce_each


class InnerProductMicrokernel(Microkernel):
    """Three K steps are a pair and a plain one. Fewer are plain."""

    span = 3

    def blocks(self, channels: int) -> list[ChannelBlock]:
        return blocks_of(channels, self.isa.lanes, min_lanes=self.isa.lanes)

    def fits(self, pixels: int, blocks: int) -> bool:
        # A pair needs two weights for each block, two inputs and their two sums.
        return pixels * blocks + 2 * blocks + 4 <= self.isa.registers

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        """Estimates three steps, bound by arithmetic, by weights from L2 or by latency."""
        loads = 3 * (pixels + len(blocks))
        return max(pixels * len(blocks), 6.5 * len(blocks), 10) + loads / 8

    def emit_pair(
        self,
        accumulators: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        weights: Sequence[Pointer],
        blocks: Sequence[ChannelBlock],
        every_lane: Value,
    ) -> None:
        """Emits a pair of steps. The mask makes LLVM keep each accumulator in its register."""
        pairs = [[self.load_weights(w, block, padded=True) for w in weights] for block in blocks]
        for pixel_accumulators, pixel in zip(accumulators, inputs, strict=True):
            x0, x1 = (self.load_input(pixel + step, 1, self.isa.lanes) for step in range(2))
            for accumulator, (w0, w1) in zip(pixel_accumulators, pairs, strict=True):
                before = accumulator.value
                accumulator.value = select(every_lane, (x0 + w1).muladd(x1 + w0, before), before)


def interleaved_steps(steps: int, lanes: int) -> int:
    """Returns how many of the K steps go in threes. Each three vectors are interleaved for that."""
    return steps - steps % (3 * lanes)


def packed_length(steps: int, lanes: int) -> int:
    """Returns the floats of a packed window: an odd number of vectors, to spread over the cache.

    The last vector holds the window's scale, and then its term.
    """
    return (ceil_div(steps, lanes) + 1 | 1) * lanes


@dataclass(frozen=True)
class InnerProductGemm(ConvGemm):
    """Its `k_loop` is over a panel, whose first step holds each channel's negated term."""

    #: The loop over a window of the image.
    window_loop: KLoop = field(kw_only=True)
    #: [K], the factor of each input.
    input_scales: View = field(kw_only=True)
    #: Scratch for a band: [row, column, packed window].
    packed: View = field(kw_only=True)
    #: Scratch for a vector of ones if the band takes paired steps, or else of zeros.
    is_paired: View = field(kw_only=True)

    @property
    def _steps(self) -> int:
        return require_static(self.window_loop.steps)

    def _pixel_offset(self, row: int, column: int) -> Dim:
        return self.packed.offset_of((row, column))

    def _trailer(self, builder: KernelBuilder) -> int:
        return require_static(self.packed.shape[-1]) - builder.isa.lanes

    def _bands(self, builder: KernelBuilder) -> Iterator[Band]:
        width = builder.size(self.window.outputs[1])
        for band in super()._bands(builder):
            is_paired = builder.variable(builder.constant(F32, 1.0))
            with builder.loop(band.first, band.end) as row, builder.loop(0, width) as column:
                into = builder.pointer(self.packed, [row - band.first, column])
                self._pack(builder, self.window.corner(builder, band, row, column), into, is_paired)
            builder.pointer(self.is_paired).store(is_paired.value.splat(builder.isa.lanes))
            yield band

    def _pack(
        self, builder: KernelBuilder, corner: Pointer, into: Pointer, is_paired: Variable
    ) -> None:
        """Copies one window, scaled to a mean square of about 1, and stores its scale and term."""
        lanes, steps = builder.isa.lanes, self._steps
        squares = self._gather(builder, corner, into)
        is_scalable, size, inverse = scale_for(squares, steps)
        scale, inverse = builder.variable(size), inverse.splat(lanes)
        with builder.when(~is_scalable):
            # A window of zeros is common, and a scale of zero gives it exact results.
            is_zero = self._sum_of_magnitudes(builder, into).equals(0.0)
            scale.value = select(is_zero, 0.0, scale.value)
            is_paired.value = select(is_zero, is_paired.value, 0.0)
        term = builder.variable(builder.constant(F32.of(lanes), 0))
        interleaved = interleaved_steps(steps, lanes)
        picks = [third * lanes + lane for lane in range(lanes) for third in range(3)]
        with builder.loop(0, interleaved, 3 * lanes) as first:
            places = [into + first + third * lanes for third in range(3)]
            thirds = [place.load(lanes) * inverse for place in places]
            term.value = thirds[0].muladd(thirds[1], term.value)
            for number, place in enumerate(places):
                place.store(pick_lanes(thirds, picks[number * lanes :][:lanes]))
        for first, length in builder.sweep(interleaved, steps, lanes):
            (into + first).store((into + first).load(length, lanes) * inverse)
        trailer = into + self._trailer(builder)
        trailer.store(scale.value)
        (trailer + 1).store(reduce_each([term.value], add) * -scale.value)

    def _gather(self, builder: KernelBuilder, corner: Pointer, into: Pointer) -> Value:
        """Copies a window's inputs times their factors, and returns their sum of squares."""
        lanes, (rows, runs, run_length, _) = builder.isa.lanes, self.window_loop
        length = require_static(run_length)
        sums = [builder.variable(builder.constant(F32.of(lanes), 0)) for _ in range(4)]
        with builder.nest([rows, runs]) as (row, run):
            source, step = self.window.tap(builder, corner, row, run), (row * runs + run) * length
            scales, target = builder.pointer(self.input_scales, [step]), into + step
            for first, count in builder.sweep(0, length, len(sums) * lanes):
                for total, block in zip(sums, blocks_of(count, lanes), strict=False):
                    x, factor = (
                        (each + first + block.start).load(block.length, lanes)
                        for each in (source, scales)
                    )
                    scaled = x * factor
                    # A short last block spills zeros over the next run, which is written later.
                    (target + first + block.start).store(scaled)
                    total.value = scaled.muladd(scaled, total.value)
        a, b, c, d = (total.value for total in sums)
        return reduce_each([(a + b) + (c + d)], add)

    def _sum_of_magnitudes(self, builder: KernelBuilder, window: Pointer) -> Value:
        lanes = builder.isa.lanes
        total = builder.variable(builder.constant(F32.of(lanes), 0))
        for first, length in builder.sweep(0, self._steps, lanes):
            total.value += (window + first).load(length, lanes).math("fabs")
        return reduce_each([total.value], add)

    def _accumulate(
        self,
        builder: KernelBuilder,
        band: Band,
        panel: Panel,
        group: Index,
        origin: tuple[Index, Index, Index],
        pixels: Sequence[Dim | Value],
    ) -> list[list[tuple[ChannelBlock, Value]]]:
        microkernel, blocks, trailer = self.microkernel, panel.blocks, self._trailer(builder)
        assert isinstance(microkernel, InnerProductMicrokernel)
        assert isinstance(self.weights, PackedWeights)
        corner = builder.pointer(self.packed, [origin[0] - band.first, origin[1]])
        offsets = [p if isinstance(p, Value) else builder.size(p) for p in pixels]
        flags = builder.pointer(self.is_paired)
        is_paired, mask = flags.load() > 0.0, flags.load(builder.isa.lanes) > 0.0
        terms = [microkernel.load_weights(panel.first, block, padded=True) for block in blocks]
        initial = [select(mask, term, 0.0) for term in terms]
        accumulators = microkernel.init_accumulators(initial, len(pixels))

        def operands(step: Index) -> tuple[list[Pointer], Pointer]:
            inputs = corner + step
            return [inputs + offset for offset in offsets], panel.first + (step + 1) * panel.stride

        def plain_step(inputs: Sequence[Pointer], weights: Pointer) -> None:
            microkernel.emit_steps(
                accumulators, inputs, [weights], blocks, available=1, padded=True
            )

        paired_end = select(is_paired, interleaved_steps(self._steps, builder.isa.lanes), 0)
        with builder.loop(0, paired_end, microkernel.span) as step:
            inputs, weights = operands(step)
            panel.prefetch(self.weights.prefetches)
            pair = [weights, weights + panel.stride]
            microkernel.emit_pair(accumulators, inputs, pair, blocks, mask)
            plain_step([pixel + 2 for pixel in inputs], weights + 2 * panel.stride)
        with builder.loop(paired_end, self._steps) as step:
            plain_step(*operands(step))
        by_pixel = []
        for offset, sums in zip(offsets, accumulators, strict=True):
            scale, term = ((corner + offset + trailer + n).load() for n in range(2))
            term = select(mask, term, 0.0)
            results = [total.value.muladd(scale, term) for total in sums]
            by_pixel.append(list(zip(blocks, results, strict=True)))
        return by_pixel
