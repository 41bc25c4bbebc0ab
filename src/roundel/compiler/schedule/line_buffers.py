"""Layers that take turns, a band of rows each, so that only a few rows lie between them.

A tensor that no step outside the chain reads lives in a line buffer, whose rows slide down as they
are done with. A chain's output may also overwrite an input from behind, which is the one use of a
chain of a single layer.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from roundel.compiler.lower import LoweredStep
from roundel.compiler.memory.arena import is_in_arena
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.memory.search import Overlap
from roundel.ir import Array, Tensor
from roundel.ir.dims import size_hint
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.row_footprint import RowFootprint

#: In the units of `Step.work`: one call, and one byte that slides.
_CALL_WORK = 400
_SLIDE_WORK = 2
#: Beyond any byte of a tensor.
_NEVER = 1 << 40


class Link(NamedTuple):
    """A step that can be run a few rows at a time."""

    step: LoweredStep
    kernel: Kernel
    output: RowFootprint
    #: Each bound covers other rows too: `firsts` those that follow, and `ends` those before.
    inputs: Sequence[RowFootprint]
    #: Every buffer that is not scratch.
    operands: Collection[object]

    @classmethod
    def of(cls, step: LoweredStep, lasting: Collection[Tensor]) -> "Link | None":
        """`lasting` holds the buffers that are not one step's scratch."""
        kernel = step.actions[0] if len(step.actions) == 1 else None
        if not isinstance(kernel, Kernel) or not (reaches := kernel.row_footprints()):
            return None
        output, *inputs = reaches
        seams = np.append(0, output.ends), np.append(output.firsts, output.tensor.size_in_bytes)
        if output.tensor not in lasting or not np.array_equal(*seams):
            return None
        uses = Counter(view.buffer for view in views_in(kernel))
        uses.subtract(reach.tensor for reach in reaches)
        everywhere = np.zeros_like(output.firsts)
        for tensor in (t for t, unknown in uses.items() if unknown and t in lasting):
            assert isinstance(tensor, Tensor)
            inputs.append(RowFootprint(tensor, everywhere, everywhere + tensor.size_in_bytes))
        inputs = [
            RowFootprint(
                tensor, np.minimum.accumulate(firsts[::-1])[::-1], np.maximum.accumulate(ends)
            )
            for tensor, firsts, ends in inputs
            if tensor in lasting
        ]
        return cls(step, kernel, output, inputs, [t for t in uses if t in lasting])

    @property
    def rows(self) -> int:
        return len(self.output.ends)

    def scratch(self, kernel: Kernel) -> list[Tensor]:
        buffers = dict.fromkeys(view.buffer for view in views_in(kernel))
        return [
            t
            for t in buffers
            if isinstance(t, Tensor) and is_in_arena(t) and t not in self.operands
        ]

    def written(self, stops: Array) -> Array:
        """The bytes of the output that are done once so many rows are."""
        return np.append(0, self.output.ends)[stops]


class Line(NamedTuple):
    """For each turn, the bytes of a tensor that are in its line buffer."""

    lows: Array
    highs: Array

    @property
    def size(self) -> int:
        return int((self.highs - self.lows).max())

    @property
    def slid(self) -> tuple[Array, Array]:
        """How far bytes slide as each turn begins, and how many do."""
        distances = np.diff(self.lows, prepend=0)
        kept = np.append(0, self.highs[:-1]) - self.lows
        return distances, np.maximum(kept, 0) * (distances > 0)


class Chain:
    """The last link computes `band` rows a turn, and the others what that needs.

    `ending` holds the tensors that nothing reads after the chain.
    """

    def __init__(
        self, links: Sequence[Link], band: int, ending: Collection[Tensor], alignment: int
    ) -> None:
        self.links, self.band, self._ending, self.alignment = links, band, ending, alignment
        self._readers: dict[Tensor, list[tuple[int, RowFootprint]]] = {}
        for number, link in enumerate(links):
            for reach in link.inputs:
                self._readers.setdefault(reach.tensor, []).append((number, reach))
        #: [link, turn]: the rows that are done after the turn, and before it.
        self.stops = self._schedule()
        self.starts = np.pad(self.stops[:, :-1], [(0, 0), (1, 0)])
        self.lines = {
            link.output.tensor: self._line(number)
            for number, link in enumerate(links)
            if self._is_inner(link)
        }

    def _is_inner(self, link: Link) -> bool:
        return link.output.tensor in self._ending and link.output.tensor in self._readers

    def _schedule(self) -> Array:
        """Earlier links get a head start at their usual pace, so that no turn is longer."""
        last = self.links[-1].rows
        paces = np.array([-(-self.band * link.rows // last) for link in self.links])[:, np.newaxis]
        turns = np.arange(1, -(-last // self.band) + 1)
        even = [np.minimum(turns * self.band, last) * link.rows // last for link in self.links]
        stops = self._with_needs(np.array(even) * [[not self._is_inner(k)] for k in self.links])
        early = np.arange(-((stops[:, :1] - 1) // paces).max(), 0)
        return self._with_needs(np.hstack([np.maximum(stops[:, :1] + early * paces, 0), stops]))

    def _with_needs(self, stops: Array) -> Array:
        for number, link in reversed(list(enumerate(self.links))):
            for reader, reach in self._readers.get(link.output.tensor, ()):
                needed = np.append(0, reach.ends)[stops[reader]]
                rows = np.searchsorted(link.output.firsts, needed)
                stops[number] = np.maximum(stops[number], rows)
        return stops

    def _still_needed(self, tensor: Tensor, by: int) -> Array:
        """For each turn, the first byte that is read again once link `by` begins its part."""
        pending = (
            np.append(reach.firsts, _NEVER)[(self.stops if number < by else self.starts)[number]]
            for number, reach in self._readers[tensor]
        )
        return np.asarray(np.minimum.reduce(list(pending)))

    def _line(self, number: int) -> Line:
        link = self.links[number]
        lows = np.minimum(
            self._still_needed(link.output.tensor, 0), link.written(self.starts[number])
        )
        return Line(lows // self.alignment * self.alignment, link.written(self.stops[number]))

    @cached_property
    def kernels(self) -> list[Kernel]:
        most = (self.stops - self.starts).max(axis=1)
        return [link.kernel.with_max_rows(int(n)) for link, n in zip(self.links, most, strict=True)]

    @cached_property
    def scratch_bytes(self) -> int:
        """The kernels run one at a time, and share it."""
        return max(
            sum(aligned(tensor.size_in_bytes, self.alignment) for tensor in link.scratch(kernel))
            for link, kernel in zip(self.links, self.kernels, strict=True)
        )

    @cached_property
    def overlap(self) -> tuple[int, tuple[Tensor, Tensor], Overlap] | None:
        """The input and output that save most by sharing bytes, after how many those are."""
        made = {link.output.tensor for link in self.links}
        choices = []
        for source in (t for t in self._readers if t in self._ending and t not in made):
            for number, link in enumerate(self.links):
                if (output := link.output.tensor) not in self.lines:
                    excess = link.written(self.stops[number]) - self._still_needed(source, number)
                    lag = aligned(max(int(excess.max()), 0), self.alignment)
                    saved = min(source.size_in_bytes, output.size_in_bytes - lag)
                    overlap = Overlap(-lag, self._lead_if_backward(source))
                    choices.append((saved, (source, output), overlap))
        return max((c for c in choices if c[0] > 0), key=lambda choice: choice[0], default=None)

    @property
    def backward_bands(self) -> tuple[Array, Array]:
        """The starts and stops of a lone link's bands, from its last rows to its first."""
        return self.links[0].rows - self.stops[0], self.links[0].rows - self.starts[0]

    def _lead_if_backward(self, source: Tensor) -> int | None:
        if len(self.links) > 1:
            return None
        starts, stops = self.backward_bands
        unread = np.maximum.reduce([reach.ends[stops - 1] for _, reach in self._readers[source]])
        return max(int((unread - self.links[0].written(starts)).max()), 0)

    @cached_property
    def extra_work(self) -> float:
        """An estimate of what it costs beyond running each step whole."""
        work = float(_SLIDE_WORK * sum(line.slid[1].sum() for line in self.lines.values()))
        bands = self.stops - self.starts
        for link, kernel, rows in zip(self.links, self.kernels, bands, strict=True):
            calls = Counter(rows[rows > 0].tolist())
            effort = sum(count * kernel.relative_cost(n) for n, count in calls.items())
            lost = max(effort - link.kernel.relative_cost(link.rows), 0) / link.rows
            work += lost * size_hint(link.step.step.work) + _CALL_WORK * calls.total()
        return work
