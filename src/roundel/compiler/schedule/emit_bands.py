"""Emits a chain as a sequence of kernel calls, one for each step and band.

The bands are known at compile time. Iterations whose arguments grow linearly are rerolled into
loops, which keeps the code small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.compiler.lower import LoweredStep, Nested
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.schedule.line_buffers import Chain
from roundel.ir import DType, Symbol, Tensor
from roundel.kernels.control import Part, Repeat
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View

_COUNTER = Symbol("band")
#: The most iterations that the body of one loop may hold.
_MAX_PERIOD = 4


@dataclass(frozen=True)
class SlideLines(Kernel):
    """Moves the rows of a line buffer to its start. The kernel's range counts bytes."""

    source: View
    destination: View

    def emit(self, builder: KernelBuilder) -> None:
        source, destination = (
            builder.pointer(view, [builder.start]) for view in (self.source, self.destination)
        )
        destination.memmove(source, builder.stop - builder.start)


class _BandCall(NamedTuple):
    """One call of a kernel, with its numbers set apart so that calls can be compared."""

    kernel: Kernel
    #: Each pair is a tensor of the kernel and the buffer that holds it.
    storage: tuple[tuple[Tensor, Tensor], ...]
    #: The first row, the end row, and then the byte offset for each pair of `storage`.
    arguments: tuple[int, ...]

    def stepping_to(self, following: "_BandCall") -> Part:
        """Returns the call whose arguments reach those of `following` when the counter is 1."""
        pairs = zip(self.arguments, following.arguments, strict=True)
        start, stop, *offsets = (now + (then - now) * _COUNTER.dim for now, then in pairs)
        placed = zip(self.storage, offsets, strict=True)
        storage = {tensor: (buffer, offset) for (tensor, buffer), offset in placed}
        return Part(self.kernel, start, stop, storage)


_Iterations = Sequence[Sequence[_BandCall]]


class BandSchedule:
    """The buffers of one chain, and its calls in each order that it can run in."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._line_buffers = {
            tensor: _byte_buffer(tensor.name, line.size)
            for tensor, line in chain.line_buffers.items()
        }
        self._scratch = _byte_buffer("", chain.scratch_bytes)
        self._slide = SlideLines(*(View.scratch(DType.UINT8, (1,)) for _ in range(2)))

    def forward(self) -> LoweredStep:
        return self._step([list(self._iteration(n)) for n in range(self.chain.stops.shape[1])])

    def backward(self) -> LoweredStep:
        """Runs a single step from its last band to its first."""
        bands = zip(*self.chain.backward_bands, strict=True)
        return self._step([[self._call(0, start, stop, 0)] for start, stop in bands])

    def at_once(self) -> LoweredStep:
        """Runs a single step in one call, when its output does not overlap its input after all."""
        return self._step([[self._call(0, 0, self.chain.steps[0].rows, 0)]])

    def _iteration(self, iteration: int) -> Iterator[_BandCall]:
        chain = self.chain
        operands = self._slide.source.buffer, self._slide.destination.buffer
        for tensor, line in chain.line_buffers.items():
            if size := int(line.slide_sizes[iteration]):
                buffer, distance = self._line_buffers[tensor], int(line.slide_distances[iteration])
                storage = tuple((t, buffer) for t in operands if isinstance(t, Tensor))
                yield _BandCall(self._slide, storage, (0, size, distance, 0))
        for number in range(len(chain.steps)):
            start, stop = chain.starts[number, iteration], chain.stops[number, iteration]
            if start < stop:
                yield self._call(number, start, stop, iteration)

    def _call(self, number: int, start: int, stop: int, iteration: int) -> _BandCall:
        chain = self.chain
        step, kernel = chain.steps[number], chain.kernels[number]
        buffered = [tensor for tensor in chain.line_buffers if tensor in step.operands]
        storage = [(tensor, self._line_buffers[tensor]) for tensor in buffered]
        offsets = [-chain.line_buffers[tensor].lows[iteration] for tensor in buffered]
        scratch_used = 0
        for tensor in step.scratch(kernel):
            storage.append((tensor, self._scratch))
            offsets.append(scratch_used)
            scratch_used += aligned(tensor.size_in_bytes, chain.alignment)
        return _BandCall(kernel, tuple(storage), tuple(map(int, (start, stop, *offsets))))

    def _step(self, iterations: _Iterations) -> LoweredStep:
        return LoweredStep(self.chain.info, list(_reroll(iterations)))


def _byte_buffer(name: str, size: int) -> Tensor:
    return Tensor(name, DType.UINT8, (size,))


def _reroll(iterations: _Iterations) -> Iterator[Nested]:
    """Yields the calls, with a loop in place of each run of them that repeats."""
    first = 0
    while first < len(iterations):
        counts = {n: _trip_count(iterations, first, n) for n in range(1, _MAX_PERIOD + 1)}
        period = max(counts, key=lambda n: n * (counts[n] - 1))
        calls = _calls(iterations, first, period)
        if counts[period] > 1:
            pairs = zip(calls, _calls(iterations, first + period, period), strict=True)
            yield Repeat(_COUNTER, counts[period], [now.stepping_to(then) for now, then in pairs])
        else:
            yield from (call.stepping_to(call) for call in calls)
        first += period * counts[period]


def _calls(iterations: _Iterations, first: int, count: int) -> list[_BandCall]:
    return [call for iteration in iterations[first : first + count] for call in iteration]


def _trip_count(iterations: _Iterations, first: int, period: int) -> int:
    """Returns how often `period` iterations repeat their calls, with arguments growing linearly."""

    def increments(start: int) -> list[int] | None:
        now, then = _calls(iterations, start, period), _calls(iterations, start + period, period)
        callees = [[(id(call.kernel), call.storage) for call in calls] for calls in (now, then)]
        if callees[0] != callees[1] or start + 2 * period > len(iterations):
            return None
        return [
            after - before
            for call, following in zip(now, then, strict=True)
            for before, after in zip(call.arguments, following.arguments, strict=True)
        ]

    count, expected = 1, increments(first)
    while expected is not None and increments(first + (count - 1) * period) == expected:
        count += 1
    return count
