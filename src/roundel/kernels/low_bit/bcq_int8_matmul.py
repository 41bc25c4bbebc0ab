"""Multiplies int8 blocks of activations by binary codes that are expanded to int8 in the L1 cache.

The dot products are those of `q8_0`'s microkernel. Many tokens share one expansion of a panel. A
single token takes each block as it is expanded, so that arithmetic overlaps the wait for memory.
Both do the same float operations in the same order, so a token's result is the same in any batch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from roundel.ir import Dim, DType
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.bcq_int8_expansion import ONES, Expander, prefetch_header
from roundel.kernels.low_bit.bcq_int8_packing import MAX_PLANES, BcqPanels, PackedGroup
from roundel.kernels.low_bit.ggml_activations import QuantizeBlocks, QuantizeBlocksByDivision
from roundel.kernels.low_bit.ggml_microkernels import Accumulators
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, I8, I32, U8, U16, U32, Index, Pointer, Value, minimum, select
from roundel.lang.targets import Target
from roundel.ops.nn.bcq import WORD_BITS

#: Expands a block of a panel, to eight words for each vector of channels.
_Expansion = Callable[[Index], Iterable[list[Value]]]


@dataclass(frozen=True)
class BcqInt8Matmul(Kernel):
    """Its rows are the bands of the matrix, within which the output channels are sorted."""

    #: [token, channel]
    epilogue: Epilogue
    inputs: QuantizeBlocks
    panels: BcqPanels
    #: Scratch, with a slot for each call that may run at once: [slot, block, byte].
    expanded: View
    #: Scratch: [slot, token, sorted channel of the band].
    sums: View

    @property
    def rows(self) -> Dim:
        return ceil_div(self._panel_count, self.panels.panels_in_band)

    @property
    def _panel_count(self) -> int:
        return require_static(self.panels.directory.shape[0])

    @property
    def _group_count(self) -> int:
        return len(self.panels.borders) - 1

    def emit(self, builder: KernelBuilder) -> None:
        slot = builder.start if self.sums.shape[0] != 1 else 0
        count = self.panels.panels_in_band
        with builder.loop(builder.start, builder.stop) as band:
            first = band * count
            with builder.loop(first, minimum(first + count, self._panel_count)) as panel:
                if builder.isa.lanes > 1:
                    # These small tables are read once, and would each stall the stream.
                    builder.pointer(self.panels.places, [panel * self.panels.width]).prefetch(0)
                    builder.pointer(self.panels.directory, [panel]).prefetch(CACHE_LINE)
                self._panel(builder, slot, panel, (panel - first) * self.panels.width)
            self._write_band(builder, slot, first * self.panels.width)

    def _panel(self, builder: KernelBuilder, slot: Index, panel: Index, channel: Index) -> None:
        tokens = builder.size(self.sums.shape[1])
        sums = builder.pointer(self.sums, [slot, 0, channel])
        expanded = builder.pointer(self.expanded, [slot])
        if isinstance(tokens, int):
            (self._one_token if tokens == 1 else self._many_tokens)(builder, panel, expanded, sums)
            return
        with builder.when(tokens.equals(1)):
            self._one_token(builder, panel, expanded, sums)
        with builder.otherwise():
            self._many_tokens(builder, panel, expanded, sums)

    def _one_token(
        self, builder: KernelBuilder, panel: Index, expanded: Pointer, sums: Pointer
    ) -> None:
        def multiply(planes: int | None) -> None:
            with builder.loop(0, self._group_count) as number:
                group = self.panels.group(builder, panel, number, planes)
                expand = self._expansion(builder, group)
                dot = partial(self._expanding_dot, builder, expand, expanded)
                self._tile(builder, group, dot, sums, 0, 1)

        if builder.isa.lanes == 1 or builder.options.minimize_ram:
            multiply(None)
            return
        # Expansion is most of the work here, so it is unrolled for each number of planes.
        own = self.panels.planes(builder, panel)
        for planes in range(1, MAX_PLANES + 1):
            with builder.when(own.equals(planes)):
                multiply(planes)

    def _expanding_dot(
        self,
        builder: KernelBuilder,
        expand: _Expansion,
        scratch: Pointer,
        block: Index,
        inputs: Sequence[Pointer],
        initial: Accumulators,
    ) -> Accumulators:
        isa = builder.isa
        if isa.dot_input is None:
            self._store_block(scratch, expand(block))
            return self.panels.microkernel.block_dot(builder, scratch, inputs, initial)
        # A four-byte dot product takes the words as they are, straight from their registers.
        dots = []
        for start, words in zip(initial[0], expand(block), strict=True):
            dot = start
            for number, word in enumerate(words):
                x = (inputs[0].to(I32) + number).load().splat(isa.lanes)
                dot = isa.dot(dot, word.bitcast(isa.dot_input), x.bitcast(I8))
            dots.append(dot)
        return [dots]

    def _many_tokens(
        self, builder: KernelBuilder, panel: Index, expanded: Pointer, sums: Pointer
    ) -> None:
        microkernel, block_bytes = self.panels.microkernel, WORD_BITS * self.panels.width
        tokens, tile = builder.size(self.sums.shape[1]), microkernel.rows

        def dot(block: Index, inputs: Sequence[Pointer], initial: Accumulators) -> Accumulators:
            return microkernel.block_dot(builder, expanded + block * block_bytes, inputs, initial)

        with builder.loop(0, self._group_count) as number:
            group = self.panels.group(builder, panel, number)
            expand = self._expansion(builder, group)
            with builder.loop(group.first_block, group.stop_block) as block:
                self._store_block(expanded + block * block_bytes, expand(block))
            for first, count in builder.sweep(0, tokens, tile, tile // 2):
                self._tile(builder, group, dot, sums, first, count)

    def _expansion(self, builder: KernelBuilder, group: PackedGroup) -> _Expansion:
        lanes = builder.isa.lanes
        expanders = [Expander(builder, group, n, lanes) for n in range(0, group.width, lanes)]
        # A microkernel for signed weights gets each byte less 128.
        flipped = (128 - self.panels.microkernel.weight_offset) * ONES
        prefetch_header(builder, group)
        return lambda block: ([word ^ flipped for word in each.block(block)] for each in expanders)

    def _store_block(self, into: Pointer, vectors: Iterable[list[Value]]) -> None:
        """Stores expanded weights as the microkernel reads them: [run, channel, byte]."""
        run, lanes = self.panels.microkernel.run, self.panels.microkernel.isa.lanes
        for vector, words in enumerate(vectors):
            for column in range(0, WORD_BITS, run):
                place = into + column * self.panels.width + vector * lanes * run
                word, *following = words[column // 4 :]
                if run <= 4:
                    element = {1: U8, 2: U16, 4: U32}[run]
                    place.to(element).store((word >> (8 * (column % 4))).to(element))
                    continue
                for half, first in enumerate((0, lanes // 2)):
                    picks = [first + n // 2 + n % 2 * lanes for n in range(lanes)]
                    (place.to(U32) + half * lanes).store(word.shuffle(picks, following[0]))

    def _tile(
        self,
        builder: KernelBuilder,
        group: PackedGroup,
        block_dot: Callable[[Index, Sequence[Pointer], Accumulators], Accumulators],
        sums: Pointer,
        first: Index,
        tokens: int,
    ) -> None:
        """Multiplies some tokens by one group of a panel, and adds that to the groups before it."""
        inputs, microkernel, lanes = self.inputs, self.panels.microkernel, builder.isa.lanes
        vectors, zeros = range(microkernel.vectors), builder.constant(F32.of(lanes), 0)

        def each_token(view: View, *place: Index) -> list[Pointer]:
            return builder.row_pointers(view, [first, *place], tokens)

        accumulators = [[builder.variable(zeros) for _ in vectors] for _ in range(tokens)]
        with builder.loop(group.first_block, group.stop_block) as block:
            starts = each_token(inputs.corrections, 0, block)
            initial = [[start.load().splat(lanes)] * len(vectors) for start in starts]
            dots = block_dot(block, each_token(inputs.values, block), initial)
            scales = each_token(inputs.scales, block)
            for own, own_dots, scale in zip(accumulators, dots, scales, strict=True):
                for accumulator, dot in zip(own, own_dots, strict=True):
                    accumulator.value = dot.to(F32).muladd(scale.load(), accumulator.value)
        for vector in vectors:
            steps = (group.steps + vector * lanes).to(F32).load(lanes)
            for token, own in enumerate(accumulators):
                place = sums + (first + token) * require_static(self.sums.shape[2]) + vector * lanes
                total = own[vector].value * steps
                if not isinstance(group.first_block, int):
                    total = select(group.first_block > 0, total + place.load(lanes), total)
                place.store(total)

    def _write_band(self, builder: KernelBuilder, slot: Index, first: Index) -> None:
        """Gathers a band's sums into the channels' own order, and applies the epilogue."""
        lanes, channels = builder.isa.lanes, require_static(self.epilogue.output.shape[1])
        stop, whole = first + require_static(self.sums.shape[2]), channels - channels % lanes

        def write(token: Index, channel: Index, count: int) -> None:
            places = builder.pointer(self.panels.places, [channel]).load(lanes)
            sums = builder.pointer(self.sums, [slot, token])
            result = builder.isa.look_up(sums, places - builder.index(first).to(I32))
            vector = OutputVector((0,), ChannelBlock(0, count, lanes), result)
            EpilogueWriter(builder, self.epilogue, [token, channel]).write([vector])

        with builder.loop(0, builder.size(self.sums.shape[1])) as token:
            with builder.loop(first, minimum(stop, whole), lanes) as channel:
                write(token, channel, lanes)
            if whole < channels:
                with builder.when(builder.index(stop) > whole):
                    write(token, whole, channels - whole)


def bcq_int8_matmul(target: Target, x: View, panels: BcqPanels, epilogue: Epilogue) -> list[Kernel]:
    """Returns the kernels for x [token, block, 32]. The output is [token, channel]."""
    microkernel, (tokens, blocks, _) = panels.microkernel, x.shape
    inputs = QuantizeBlocksByDivision(
        x,
        View.scratch(microkernel.input_type, x.shape),
        View.scratch(DType.FLOAT32, (tokens, blocks)),
        View.scratch(DType.INT32, (tokens, 1, blocks)),
        # Expanded bytes are centered on 127, and the microkernel's own weights on 128.
        microkernel.weight_offset - 1,
    )
    bands = ceil_div(require_static(panels.directory.shape[0]), panels.panels_in_band)
    slots = bands if target.options.threads > 1 else 1
    expanded = slots, 1 if tokens == 1 else blocks, WORD_BITS * panels.width
    sums = slots, tokens, panels.panels_in_band * panels.width
    scratch = View.scratch(DType.UINT8, expanded), View.scratch(DType.FLOAT32, sums)
    return [inputs, BcqInt8Matmul(epilogue, inputs, panels, *scratch)]
