"""Chooses how to run each stretch of steps, for the least time within a limit on memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from roundel.compiler.lower import LoweredGraph, LoweredStep
from roundel.compiler.memory.arena import Arena, arena_live_ranges
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.schedule.emit_bands import Turns
from roundel.compiler.schedule.line_buffers import Chain, Link
from roundel.ir import Tensor
from roundel.ir.dims import size_hint

_BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LONGEST_CHAIN = 12
#: The share of time that is given up for memory when nobody has asked for it.
_FREE_SHARE = 0.015
#: Limits to try below the one asked for, if gaps between buffers spoil the fit.
_RETRIES = 5
_LAST_RESORTS = (1, 0.95, 0.8)
#: So much work that any option within a wish beats all those beyond it.
_WORK_OF_A_BYTE_TOO_MANY = 1e9


class _Option(NamedTuple):
    """A way to run the steps from `first` up to some other: as a chain, or a lone one whole."""

    first: int
    size: int
    work: float
    chain: Chain | None = None


class RamPlan(NamedTuple):
    graph: LoweredGraph
    arena: Arena


class RamScheduler:
    def __init__(self, graph: LoweredGraph, alignment: int) -> None:
        self._graph, self._alignment = graph, alignment
        lifetimes = Liveness(graph.steps)
        spans = arena_live_ranges(graph, lifetimes)
        self._sizes = {
            tensor: aligned(size_hint(graph.placement.size_in_bytes(tensor)), alignment)
            for tensor in spans
        }
        changes = np.zeros(lifetimes.time + 3, np.int64)
        for tensor, (first, last) in spans.items():
            changes[first] += self._sizes[tensor]
            changes[last + 1] -= self._sizes[tensor]
        held = changes.cumsum()
        #: The bytes that are kept from before each step, and after the last.
        self._entering = [int(held[time - 1]) for time in lifetimes.starts]
        for output, inputs in lifetimes.replaceable.items():
            if output in spans and any(
                spans.get(t, (0, -1))[1] == spans[output][0] for t in inputs
            ):
                held[spans[output][0]] -= self._sizes[output]
        self._whole: list[int] = np.maximum.reduceat(held, lifetimes.starts).tolist()
        self._last_steps = {
            tensor: bisect_right(lifetimes.starts, last) - 1 + (last > lifetimes.time)
            for tensor, (first, last) in spans.items()
            if first < last and tensor not in graph.placement.layouts
        }
        self._links = [Link.of(step, self._last_steps) for step in graph.steps]
        self._chains_ending_at = cache(self._find_chains)

    def whole(self) -> RamPlan:
        """Every step in one piece."""
        return self._plan(self._choose(max(self._whole, default=0)))

    def by_default(self) -> RamPlan:
        """The least memory that costs next to no time."""
        spare = _FREE_SHARE * sum(size_hint(step.step.work) for step in self._graph.steps)
        return self._plan(self._choose(self._least_limit(spare)))

    def within(self, limit: int) -> RamPlan:
        """The fastest plan that fits or, if there is none, the smallest."""
        least, wanted = self._least_limit(inf), limit
        for tries_left in range(_RETRIES, 0, -1):
            if wanted <= least:
                break
            options = self._choose(wanted)
            if (plan := self._plan(options)).arena.size <= limit:
                return plan
            peak = max(option.size for option in options)
            wanted = peak - max(plan.arena.size - limit, (peak - least) // tries_left, 1)
        # Steps that come close to the fullest leave the packing no freedom, so those shrink too.
        smallest = []
        for share in _LAST_RESORTS:
            smallest.append(self._plan(self._choose(least, wish=int(share * least))))
            if smallest[-1].arena.size <= limit:
                break
        return min(smallest, key=lambda plan: plan.arena.size)

    def _least_limit(self, spare_work: float) -> int:
        def is_enough(limit: int) -> bool:
            options = self._choose(limit)
            return bool(options) and sum(option.work for option in options) <= spare_work

        return bisect_left(range(max(self._whole, default=0)), True, key=is_enough)

    def _choose(self, limit: int, wish: int | None = None) -> list[_Option]:
        """The cheapest options within the limit that cover all the steps, if there are any."""
        count, wish = len(self._whole), limit if wish is None else wish
        work: list[float] = [0, *[inf] * count]
        chosen: dict[int, _Option] = {}
        # A chain can only help where some step of it would not fit by itself.
        since_too_large = _LONGEST_CHAIN
        for last, size in enumerate(self._whole):
            since_too_large = 0 if size > wish else since_too_large + 1
            chains = self._chains_ending_at(last) if since_too_large < _LONGEST_CHAIN else []
            for option in (_Option(last, size, 0), *chains):
                total = work[option.first] + option.work
                total += max(option.size - wish, 0) * _WORK_OF_A_BYTE_TOO_MANY
                if option.size <= limit and total < work[last + 1]:
                    work[last + 1], chosen[last + 1] = total, option
        options = []
        while count in chosen:
            options.append(chosen[count])
            count = options[-1].first
        return options[::-1]

    def _find_chains(self, last: int) -> list[_Option]:
        links: list[Link] = []
        options: list[_Option] = []
        for first in range(last, max(last - _LONGEST_CHAIN, -1), -1):
            if (link := self._links[first]) is None:
                break
            links = [link, *links]
            # A longer chain is of no use unless the rest of it reads what this link writes.
            if first == last or self._last_steps[link.output.tensor] <= last:
                options += self._banded(links, first, last)
        return options

    def _banded(self, links: Sequence[Link], first: int, last: int) -> Iterator[_Option]:
        touched = {t for link in links for t in link.operands if isinstance(t, Tensor)}
        ending = {tensor for tensor in touched if self._last_steps[tensor] <= last}
        for band in (band for band in _BANDS if band < links[-1].rows):
            chain = Chain(links, band, ending, self._alignment)
            outputs = (link.output.tensor for link in links)
            size = self._entering[first] + chain.scratch_bytes
            size += sum(self._sizes[tensor] for tensor in outputs if tensor not in chain.lines)
            size += sum(aligned(line.size, self._alignment) for line in chain.lines.values())
            size -= chain.overlap[0] if chain.overlap else 0
            if size >= max(self._whole[first : last + 1]):
                return
            yield _Option(first, size, chain.extra_work, chain)

    def _plan(self, options: Sequence[_Option]) -> RamPlan:
        turns = {n: Turns(option.chain) for n, option in enumerate(options) if option.chain}
        steps = [
            turns[number].forward() if number in turns else self._graph.steps[option.first]
            for number, option in enumerate(options)
        ]
        overlaps = dict(t.chain.overlap[1:] for t in turns.values() if t.chain.overlap)
        peak = max((option.size for option in options), default=0)
        graph = self._graph._replace(steps=steps)
        arena = Arena(graph, overlaps, self._alignment, peak)
        directed = [_directed(turns[n], arena) if n in turns else s for n, s in enumerate(steps)]
        return RamPlan(graph._replace(steps=directed), arena)


def _directed(turns: Turns, arena: Arena) -> LoweredStep:
    """A lone link goes whichever way keeps its output clear of what it has yet to read."""
    chain = turns.chain
    if len(chain.links) > 1:
        return turns.forward()
    if chain.overlap is None:
        return turns.at_once()
    _, pair, overlap = chain.overlap
    (source, source_end), (output, output_end) = map(arena.extent, pair)
    if output_end <= source or source_end <= output:
        return turns.at_once()
    assert overlap.ahead is not None
    return turns.forward() if output - source <= overlap.ahead else turns.backward()
