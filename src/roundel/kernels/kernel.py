"""What a kernel is, and the frame in which its generator runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from roundel.ir import Dim, DType, Symbol, Tensor
from roundel.ir.dims import terms_of
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, Builder, Function, Index, Pointer, Value
from roundel.lang.targets import Isa, Target

_Holder = TypeVar("_Holder")
#: Better names for what some fields hold. An empty one keeps that of the field around it.
_STEMS = {"arguments": "operand", "expression": "operand", "first": "table", "view": ""}


@dataclass(frozen=True)
class Kernel:
    """One call of generated code. The fields say everything that the code depends on.

    The code computes a range of `rows`, and writes nothing that belongs to another row.
    """

    @property
    def rows(self) -> Dim:
        """With just one, a kernel may ignore its range."""
        return 1

    @property
    def grain(self) -> int:
        """A range that is no multiple of so many rows is slower."""
        return 1

    @property
    def overwritable(self) -> Sequence[View]:
        """Inputs that the output may replace: no element is written before its last reading."""
        return ()

    def row_footprints(self) -> list[RowFootprint]:
        """What each row touches of the output and then of each input, if the kernel can say."""
        return []

    def with_max_rows(self, rows: int) -> Kernel:
        """The kernel with only the scratch that it needs for so many rows at a time."""
        return self

    def relative_cost(self, rows: int) -> float:
        """Roughly what a call for so many rows costs, counted in rows."""
        return rows

    def emit(self, builder: KernelBuilder) -> None:
        raise NotImplementedError


class Argument(NamedTuple):
    tensor: Tensor
    byte_offset: Dim


class Generated(NamedTuple):
    """Its parameters are the buffers, the range, then the symbols and the fault as they arose."""

    function: Function
    extra_parameters: tuple[Symbol | None, ...]


@cache
def _may_hold_views(kind: type) -> bool:
    return is_dataclass(kind) and not issubclass(kind, Isa | Target)


def map_views(holder: _Holder, change: Callable[[View], View]) -> _Holder:
    """A copy of nested tuples and dataclasses with each view in them changed."""
    item: Any = holder
    kind: Any = type(item)
    if kind is View:
        item = change(item)
    elif kind is tuple:
        item = tuple([map_views(element, change) for element in item])
    elif _may_hold_views(kind):
        item = kind(**{name: map_views(value, change) for name, value in vars(item).items()})
    result: _Holder = item
    return result


def views_in(holder: object) -> list[View]:
    """In the order in which `map_views` meets them."""
    return [view for _, view in _named_views(holder)]


def _named_views(holder: object) -> list[tuple[str, View]]:
    """Each view with the name of the innermost field that holds it, for code that people read."""
    found = []

    def visit(item: Any, field: str) -> None:
        kind: type = type(item)
        if kind is View:
            found.append((field, item))
        elif kind is tuple:
            for part in item:
                visit(part, field)
        elif _may_hold_views(kind):
            for name, part in vars(item).items():
                visit(part, _STEMS.get(name, name) or field)

    visit(holder, "buffer")
    return found


def abstract(kernel: Kernel) -> tuple[Kernel, list[Argument]]:
    """Separates a call into its key, which equal calls share, and where its data is."""
    firsts: dict[tuple[Tensor | int, DType], tuple[int, View]] = {}

    def number(view: View) -> View:
        slot, first = firsts.setdefault((view.buffer, view.dtype), (len(firsts), view))
        offset = view.offset + first.offset * -1
        return replace(view, buffer=slot, offset=offset, border=view.border._replace(fill=0))

    key = map_views(kernel, number)
    arguments = []
    for _, view in firsts.values():
        assert isinstance(view.buffer, Tensor)
        arguments.append(Argument(view.buffer, view.offset * view.element.bytes))
    return key, arguments


def generate(key: Kernel, name: str, target: Target) -> Generated:
    builder = KernelBuilder(name, target, key)
    key.emit(builder)
    builder.return_(0)
    return Generated(builder.function, tuple(builder.extra_parameters))


def compute_dim(dim: Dim, value_of: Callable[[Symbol], Value]) -> Index:
    total: Index = 0
    for symbols, factor in terms_of(dim):
        term: Index = factor
        for symbol in symbols:
            term = term * value_of(symbol)
        total = total + term
    return total


class KernelBuilder(Builder):
    """A builder that knows views, symbolic lengths and the range to compute."""

    def __init__(self, name: str, target: Target, key: Kernel) -> None:
        super().__init__(name)
        self.isa, self.options = target.isa, target.options
        self.strict = target.options.strict
        self.function.has_masks, self.function.tuning = target.isa.has_masks, target.isa.tuning
        self._buffers: dict[Tensor | int, Pointer] = {}
        for stem, view in _named_views(key):
            if view.buffer not in self._buffers:
                self._buffers[view.buffer] = Pointer(self.parameter(stem, view.element.pointer))
        self.start = self.parameter("start", INDEX)
        self.stop = self.parameter("stop", INDEX)
        self.is_part = False
        #: None stands for the place where faults are reported.
        self.extra_parameters: dict[Symbol | None, Value] = {}

    def _extra(self, symbol: Symbol | None) -> Value:
        if symbol not in self.extra_parameters:
            described = ("length", INDEX) if symbol else ("fault", I64.pointer)
            self.extra_parameters[symbol] = self.parameter(*described)
        return self.extra_parameters[symbol]

    def size(self, dim: Dim) -> Index:
        return dim if isinstance(dim, int) else compute_dim(dim, self._extra)

    def pointer(self, view: View, position: Sequence[Index] = ()) -> Pointer:
        """The address of an element, whose position is given for the leading axes."""
        address = self._buffers[view.buffer].to(view.element) + self.size(view.offset)
        for index, stride in zip(position, view.strides, strict=False):
            if stride != 0:
                address += index * self.size(stride)
        return address

    def advance(self, view: View, elements: Index) -> None:
        """Moves every view of this one's buffer, for the rest of the kernel."""
        self._buffers[view.buffer] += elements

    @contextmanager
    def part(self, start: Value, stop: Value, shifts: Mapping[View, Index]) -> Iterator[None]:
        """For one kernel within another: with its own range, and some views moved."""
        outer = self.start, self.stop, dict(self._buffers)
        self.start, self.stop, self.is_part = start, stop, True
        for view, elements in shifts.items():
            self.advance(view, elements)
        yield
        (self.start, self.stop, self._buffers), self.is_part = outer, False

    def fail(self, *numbers: Index) -> None:
        """Ends the run, and hands the numbers to the fault of the `Failing` around it."""
        for place, number in enumerate(numbers):
            (Pointer(self._extra(None)) + place).store(self.index(number).to(I64))
        self.return_(1)

    def unravel(self, flat: Index, shape: Sequence[Dim]) -> list[Index]:
        """The position of the element that comes at `flat` in row-major order."""
        position: list[Index] = [0] * len(shape)
        moving = [axis for axis, dim in enumerate(shape) if dim != 1]
        for axis in reversed(moving[1:]):
            length = self.size(shape[axis])
            position[axis], flat = self.index(flat) % length, self.index(flat) // length
        if moving:
            position[moving[0]] = flat
        return position

    @contextmanager
    def nest(self, shape: Sequence[Dim], *, ranged: bool = False) -> Iterator[list[Index]]:
        """A loop for each axis. If `ranged`, the first covers only the kernel's range."""
        bounds: list[tuple[Index, Index]] = [(0, self.size(dim)) for dim in shape]
        if ranged:
            bounds[0] = (self.start, self.stop)
        with ExitStack() as loops:
            yield [loops.enter_context(self.loop(*bound)) for bound in bounds]

    def sweep(self, start: Index, stop: Index, *sizes: int) -> Iterator[tuple[Index, int]]:
        """Yields the position and length of pieces that cover a span, inside loops over them.

        Pieces have the first size. A known remainder is one more piece; an unknown one is
        covered by the other sizes in turn, and finally one by one.
        """
        if isinstance(start, int) and isinstance(stop, int):
            whole = stop - (stop - start) % sizes[0]
            if whole > start:
                with self.loop(start, whole, sizes[0]) as position:
                    yield position, sizes[0]
            if whole < stop:
                yield whole, stop - whole
            return
        for size in dict.fromkeys((*sizes, 1)):
            end = stop - (stop - start) % size if size > 1 else stop
            with self.loop(start, end, size) as position:
                yield position, size
            start = end

    def sweep_vectors(self, length: Dim, lanes: int, most: int = 4) -> Iterator[tuple[Index, int]]:
        """A `sweep` of an axis by a few vectors at a time, or by elements if there is one lane."""
        return self.sweep(0, self.size(length), *((most * lanes, lanes) if lanes > 1 else (1,)))
