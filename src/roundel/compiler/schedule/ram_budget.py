"""Chooses chains for memory: the fastest schedule whose arena fits a limit on RAM.

Dynamic programming divides the steps into chains and unfused steps. A bisection over the limit
finds the least memory that is possible, or that costs almost no time.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from roundel.compiler.lower import LoweredGraph, LoweredStep
from roundel.compiler.memory.arena import Arena
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.schedule.emit_bands import BandSchedule
from roundel.compiler.schedule.line_buffers import Chain
from roundel.compiler.schedule.row_analysis import RowAnalysis
from roundel.ir.dims import size_hint

_BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MAX_CHAIN_STEPS = 12
#: The fraction of the run time that is traded for memory when no limit is given.
_DEFAULT_SLOWDOWN = 0.015
#: How many lower limits are tried if fragmentation makes the arena too large.
_RETRIES = 5
#: Soft limits to try when nothing else fits, as fractions of the least possible limit.
_LAST_RESORTS = (1, 0.95, 0.8)

# These costs are in the units of `StepInfo.work`.
_WORK_PER_CALL = 400
_WORK_PER_BYTE_MOVED = 2
#: So high that any option within a soft limit beats all those beyond it.
_WORK_PER_EXCESS_BYTE = 1e9


class _Option(NamedTuple):
    """One way to run some steps, starting at `first`: as a chain, or one step unfused."""

    first: int
    peak_bytes: int
    extra_work: float
    chain: Chain | None = None


class RamPlan(NamedTuple):
    graph: LoweredGraph
    arena: Arena


class RamScheduler:
    def __init__(self, graph: LoweredGraph, alignment: int) -> None:
        self._graph, self._alignment = graph, alignment
        self._analysis = RowAnalysis(graph)
        liveness, ranges = self._analysis.liveness, self._analysis.live_ranges
        self._sizes = {
            tensor: aligned(size_hint(graph.placement.size_in_bytes(tensor)), alignment)
            for tensor in ranges
        }
        changes = np.zeros(liveness.time + 3, np.int64)
        for tensor, (first, last) in ranges.items():
            changes[first] += self._sizes[tensor]
            changes[last + 1] -= self._sizes[tensor]
        live_bytes = changes.cumsum()
        #: The bytes that are live on entry to each step.
        self._live_in = [int(live_bytes[time - 1]) for time in liveness.starts]
        for output, inputs in liveness.overwritable.items():
            input_ends = {ranges[tensor][1] for tensor in inputs if tensor in ranges}
            if output in ranges and ranges[output][0] in input_ends:
                live_bytes[ranges[output][0]] -= self._sizes[output]
        #: The peak of each step when it is not fused.
        self._peaks: list[int] = np.maximum.reduceat(live_bytes, liveness.starts).tolist()
        self._chains_ending_at = cache(self._find_chains)

    def unfused(self) -> RamPlan:
        """Returns the plan in which each step runs in one piece."""
        return self._plan(self._choose(max(self._peaks, default=0)))

    def by_default(self) -> RamPlan:
        """Returns the smallest plan that costs almost no time."""
        work = sum(size_hint(step.info.work) for step in self._graph.steps)
        return self._plan(self._choose(self._least_limit(_DEFAULT_SLOWDOWN * work)))

    def within(self, limit: int) -> RamPlan:
        """Returns the fastest plan that fits or, if there is none, the smallest."""
        least, attempt = self._least_limit(inf), limit
        for tries_left in range(_RETRIES, 0, -1):
            if attempt <= least:
                break
            options = self._choose(attempt)
            if (plan := self._plan(options)).arena.size <= limit:
                return plan
            peak = max(option.peak_bytes for option in options)
            attempt = peak - max(plan.arena.size - limit, (peak - least) // tries_left, 1)
        # Steps that come close to the peak leave the packing no freedom, so those shrink too.
        plans = []
        for fraction in _LAST_RESORTS:
            plans.append(self._plan(self._choose(least, soft_limit=int(fraction * least))))
            if plans[-1].arena.size <= limit:
                break
        return min(plans, key=lambda plan: plan.arena.size)

    def _least_limit(self, max_extra_work: float) -> int:
        def is_feasible(limit: int) -> bool:
            options = self._choose(limit)
            return bool(options) and sum(option.extra_work for option in options) <= max_extra_work

        return bisect_left(range(max(self._peaks, default=0)), True, key=is_feasible)

    def _choose(self, limit: int, soft_limit: int | None = None) -> list[_Option]:
        """Returns the cheapest options within the limit that cover all the steps, or none."""
        count = len(self._peaks)
        soft_limit = limit if soft_limit is None else soft_limit
        # Entry n is the least extra work for the first n steps, and the option that ends them.
        work: list[float] = [0, *[inf] * count]
        chosen: dict[int, _Option] = {}
        # A chain can only help if it has a step that would not fit unfused.
        since_too_large = _MAX_CHAIN_STEPS
        for last, peak in enumerate(self._peaks):
            since_too_large = 0 if peak > soft_limit else since_too_large + 1
            chains = self._chains_ending_at(last) if since_too_large < _MAX_CHAIN_STEPS else []
            for option in (_Option(last, peak, 0), *chains):
                total = work[option.first] + option.extra_work
                total += max(option.peak_bytes - soft_limit, 0) * _WORK_PER_EXCESS_BYTE
                if option.peak_bytes <= limit and total < work[last + 1]:
                    work[last + 1], chosen[last + 1] = total, option
        options = []
        while count in chosen:
            options.append(chosen[count])
            count = options[-1].first
        return options[::-1]

    def _find_chains(self, last: int) -> list[_Option]:
        options: list[_Option] = []
        for first in range(last, max(last - _MAX_CHAIN_STEPS, -1), -1):
            step = self._analysis.row_step(first)
            if step is None or not step.is_dense:
                break
            # Adding a step in front helps only if its output dies within the chain.
            if first == last or self._analysis.last_use[step.output.tensor] <= last:
                options += self._options_by_band(range(first, last + 1))
        return options

    def _options_by_band(self, numbers: range) -> Iterator[_Option]:
        """Yields the chain with ever larger bands, for as long as it saves memory."""
        for band in _BANDS:
            chain = Chain.of(self._analysis, numbers, band, self._alignment)
            if chain is None or band >= chain.steps[-1].rows:
                return
            peak = self._live_in[numbers.start] + self._added_bytes(chain)
            if peak >= max(self._peaks[numbers.start : numbers.stop]):
                return
            yield _Option(numbers.start, peak, _extra_work(chain), chain)

    def _added_bytes(self, chain: Chain) -> int:
        """Returns the memory that a chain needs beyond what is live on entry."""
        lines = chain.line_buffers
        outputs = (step.output.tensor for step in chain.steps)
        size = chain.scratch_bytes + sum(self._sizes[t] for t in outputs if t not in lines)
        size += sum(aligned(line.size, self._alignment) for line in lines.values())
        return size - chain.input_reuse.saved_bytes if chain.input_reuse else size

    def _plan(self, options: Sequence[_Option]) -> RamPlan:
        schedules = [BandSchedule(option.chain) if option.chain else None for option in options]
        steps = [
            schedule.forward() if schedule else self._graph.steps[option.first]
            for option, schedule in zip(options, schedules, strict=True)
        ]
        reuses = (option.chain.input_reuse for option in options if option.chain)
        overlaps = {(reuse.input, reuse.output): reuse.overlap for reuse in reuses if reuse}
        peak = max((option.peak_bytes for option in options), default=0)
        arena = Arena(self._graph._replace(steps=steps), overlaps, self._alignment, peak)
        steps = [
            _in_safe_direction(schedule, arena) if schedule else step
            for step, schedule in zip(steps, schedules, strict=True)
        ]
        return RamPlan(self._graph._replace(steps=steps), arena)


def _extra_work(chain: Chain) -> float:
    """Estimates what a chain costs beyond its steps unfused: moves, calls and partial tiles."""
    moved = sum(line.slide_sizes.sum() for line in chain.line_buffers.values())
    work = float(_WORK_PER_BYTE_MOVED * moved)
    bands = chain.stops - chain.starts
    for step, kernel, rows in zip(chain.steps, chain.kernels, bands, strict=True):
        calls = Counter(rows[rows > 0].tolist())
        cost = sum(count * kernel.relative_cost(band) for band, count in calls.items())
        slowdown = max(cost - step.kernel.relative_cost(step.rows), 0) / step.rows
        work += slowdown * size_hint(step.step.info.work) + _WORK_PER_CALL * calls.total()
    return work


def _in_safe_direction(schedule: BandSchedule, arena: Arena) -> LoweredStep:
    """Runs a single step in the direction that keeps its output off the input yet to be read."""
    reuse = schedule.chain.input_reuse
    if len(schedule.chain.steps) > 1:
        return schedule.forward()
    if reuse is None:
        return schedule.at_once()
    (source, source_end), (output, output_end) = map(arena.extent, (reuse.input, reuse.output))
    if output_end <= source or source_end <= output:
        return schedule.at_once()
    assert reuse.overlap.forward_max is not None
    is_forward = output - source <= reuse.overlap.forward_max
    return schedule.forward() if is_forward else schedule.backward()
