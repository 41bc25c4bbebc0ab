"""A chain as one step: its turns in order, with those that repeat rolled up into loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.compiler.lower import LoweredStep, Nested
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.program import StepInfo
from roundel.compiler.schedule.line_buffers import Chain
from roundel.ir import DType, Symbol, Tensor
from roundel.kernels.control import Part, Repeat
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View

_TURN = Symbol("turn")
#: The most turns that one pass of a loop may hold.
_LONGEST_PERIOD = 4


@dataclass(frozen=True)
class Slide(Kernel):
    """Moves as many bytes as it has rows. The two places may overlap."""

    source: View
    destination: View

    def emit(self, builder: KernelBuilder) -> None:
        source, destination = (
            builder.pointer(v, [builder.start]) for v in (self.source, self.destination)
        )
        destination.take(source, builder.stop - builder.start)


class _Move(NamedTuple):
    """A `Part` whose numbers are apart from the rest: the start, the stop, then the offsets."""

    kernel: Kernel
    homes: tuple[tuple[Tensor, Tensor], ...]
    numbers: tuple[int, ...]

    def part(self, later: "_Move") -> Part:
        """With numbers that become those of `later` as the loop's counter goes from 0 to 1."""
        pairs = zip(self.numbers, later.numbers, strict=True)
        start, stop, *offsets = (mine + (theirs - mine) * _TURN.dim for mine, theirs in pairs)
        placed = zip(self.homes, offsets, strict=True)
        return Part(self.kernel, start, stop, {t: (home, offset) for (t, home), offset in placed})


class Turns:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._lines = {t: _bytes(t.name, line.size) for t, line in chain.lines.items()}
        self._scratch = _bytes("", chain.scratch_bytes)
        self._slide = Slide(*(View.scratch(DType.UINT8, (1,)) for _ in range(2)))

    def forward(self) -> LoweredStep:
        return self._step([list(self._turn(turn)) for turn in range(self.chain.stops.shape[1])])

    def backward(self) -> LoweredStep:
        bands = zip(*self.chain.backward_bands, strict=True)
        return self._step([[self._move(0, start, stop, 0)] for start, stop in bands])

    def at_once(self) -> LoweredStep:
        """For a lone link whose output was given room of its own after all."""
        return self._step([[self._move(0, 0, self.chain.links[0].rows, 0)]])

    def _turn(self, turn: int) -> Iterator[_Move]:
        chain, ends = self.chain, (self._slide.source.buffer, self._slide.destination.buffer)
        for tensor, line in chain.lines.items():
            distance, length = (int(each[turn]) for each in line.slid)
            if length:
                homes = tuple((end, self._lines[tensor]) for end in ends if isinstance(end, Tensor))
                yield _Move(self._slide, homes, (0, length, distance, 0))
        for number in range(len(chain.links)):
            if (start := chain.starts[number, turn]) < (stop := chain.stops[number, turn]):
                yield self._move(number, start, stop, turn)

    def _move(self, number: int, start: int, stop: int, turn: int) -> _Move:
        chain = self.chain
        link, kernel = chain.links[number], chain.kernels[number]
        lined = [tensor for tensor in chain.lines if tensor in link.operands]
        homes = [(tensor, self._lines[tensor]) for tensor in lined]
        offsets = [-chain.lines[tensor].lows[turn] for tensor in lined]
        used = 0
        for tensor in link.scratch(kernel):
            homes.append((tensor, self._scratch))
            offsets.append(used)
            used += aligned(tensor.size_in_bytes, chain.alignment)
        return _Move(kernel, tuple(homes), tuple(map(int, (start, stop, *offsets))))

    def _step(self, turns: Sequence[Sequence[_Move]]) -> LoweredStep:
        described = StepInfo.joined([link.step.step for link in self.chain.links])
        return LoweredStep(described, list(_rolled(turns)))


def _bytes(name: str, size: int) -> Tensor:
    return Tensor(name, DType.UINT8, (size,))


def _rolled(turns: Sequence[Sequence[_Move]]) -> Iterator[Nested]:
    first = 0
    while first < len(turns):
        counts = {n: _repeats(turns, first, n) for n in range(1, _LONGEST_PERIOD + 1)}
        period = max(counts, key=lambda n: n * (counts[n] - 1))
        now, later = (_moves(turns, first + n * period, period) for n in (0, 1))
        if counts[period] > 1:
            body = [move.part(then) for move, then in zip(now, later, strict=True)]
            yield Repeat(_TURN, counts[period], body)
        else:
            yield from (move.part(move) for move in now)
        first += period * counts[period]


def _moves(turns: Sequence[Sequence[_Move]], first: int, period: int) -> list[_Move]:
    return [move for turn in turns[first : first + period] for move in turn]


def _repeats(turns: Sequence[Sequence[_Move]], first: int, period: int) -> int:
    """How many runs of so many turns have the same calls, with numbers that grow evenly."""

    def growth(start: int) -> list[int] | None:
        now, later = _moves(turns, start, period), _moves(turns, start + period, period)
        calls = [[(id(move.kernel), move.homes) for move in moves] for moves in (now, later)]
        if calls[0] != calls[1] or start + 2 * period > len(turns):
            return None
        pairs = (zip(a.numbers, b.numbers, strict=True) for a, b in zip(now, later, strict=True))
        return [after - before for numbers in pairs for before, after in numbers]

    count, usual = 1, growth(first)
    while usual is not None and growth(first + (count - 1) * period) == usual:
        count += 1
    return count
