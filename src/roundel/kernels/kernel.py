"""Defines `Kernel`, the unit of generated code, and `KernelBuilder`, which traces its body.

A kernel is a frozen dataclass of views and numbers. With its buffers abstracted away it is its own
cache key, so layers of equal shape share one function. Weights, scales and zero points are data,
and symbolic dimensions are arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from roundel.ir import Dim, DType, Polynomial, Symbol, Tensor
from roundel.ir.dims import terms_of
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, Builder, Function, Index, Pointer, Value
from roundel.lang.hoisting import hoist_invariants
from roundel.lang.targets import Isa, Target
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.unrolling import unroll_short_loops

_Holder = TypeVar("_Holder")
#: Fields that hold views name the parameters of exported C. These fields get a better name, or,
#: where it is empty, the name of the enclosing field.
_PARAMETER_NAMES = {"arguments": "operand", "expression": "operand", "first": "table", "view": ""}


@dataclass(frozen=True)
class Kernel:
    """One call of generated code. Its fields hold everything that the code depends on.

    The work is divided into `rows`, the units of its parallel loop, which each subclass defines. A
    call computes a range of rows and writes nothing that belongs to another row, so that threads
    can share a kernel and a scheduler can interleave several.
    """

    @property
    def rows(self) -> Dim:
        """The number of parallel work units. A kernel with only one may ignore its range."""
        return 1

    @property
    def grain(self) -> int:
        """The grain size: a range that is not a multiple of this many rows runs slower."""
        return 1

    @property
    def overwritable(self) -> Sequence[View]:
        """Inputs that the output may overwrite in place, as each element is read first."""
        return ()

    @property
    def hoists_addresses(self) -> bool:
        """Whether, with symbolic sizes, address arithmetic is moved out of the loops.

        That helps short loop bodies, but slows a register tile, which has no registers to spare.
        """
        return False

    def row_footprints(self) -> list[RowFootprint]:
        """Returns the bytes that each row touches of the output and the inputs, if known."""
        return []

    def with_max_rows(self, rows: int) -> Kernel:
        """Returns this kernel with just enough scratch for `rows` rows per call."""
        return self

    def relative_cost(self, rows: int) -> float:
        """Estimates the cost of one call for `rows` rows, in units of one row's work."""
        return rows

    def emit(self, builder: KernelBuilder) -> None:
        """Traces the code for the rows from `builder.start` up to `builder.stop`."""
        raise NotImplementedError


class Argument(NamedTuple):
    """The buffer that a call passes for one pointer parameter."""

    tensor: Tensor
    byte_offset: Dim


class Generated(NamedTuple):
    """A kernel's traced function.

    Its parameters are the buffers, the row range, and then the symbols and the fault pointer in the
    order of their first use.
    """

    function: Function
    extra_parameters: tuple[Symbol | None, ...]


@cache
def may_hold_views(kind: type) -> bool:
    return is_dataclass(kind) and not issubclass(kind, Isa | Target | Polynomial | Symbol)


def map_views(holder: _Holder, change: Callable[[View], View]) -> _Holder:
    """Returns a copy of nested tuples and dataclasses with `change` applied to every view."""
    item: Any = holder
    kind: Any = type(item)
    if kind is View:
        item = change(item)
    elif kind is tuple:
        item = tuple([map_views(element, change) for element in item])
    elif may_hold_views(kind):
        item = kind(**{name: map_views(value, change) for name, value in vars(item).items()})
    result: _Holder = item
    return result


def views_in(holder: object) -> list[View]:
    """Returns the views in nested tuples and dataclasses, in the order of `map_views`."""
    return [view for _, view in _named_views(holder)]


def _named_views(holder: object) -> list[tuple[str, View]]:
    """Returns each view with the name of the innermost field that holds it."""
    found = []

    def visit(item: Any, field: str) -> None:
        kind: type = type(item)
        if kind is View:
            found.append((field, item))
        elif kind is tuple:
            for part in item:
                visit(part, field)
        elif may_hold_views(kind):
            for name, part in vars(item).items():
                visit(part, _PARAMETER_NAMES.get(name, name) or field)

    visit(holder, "buffer")
    return found


def abstract(kernel: Kernel) -> tuple[Kernel, list[Argument]]:
    """Splits a kernel into a cache key, with numbers in place of buffers, and its arguments."""
    first_views: dict[tuple[Tensor | int, DType], tuple[int, View]] = {}

    def number(view: View) -> View:
        slot, first = first_views.setdefault((view.buffer, view.dtype), (len(first_views), view))
        offset = view.offset - first.offset
        return replace(view, buffer=slot, offset=offset, border=view.border._replace(fill=0))

    key = map_views(kernel, number)
    arguments = []
    for _, view in first_views.values():
        assert isinstance(view.buffer, Tensor)
        arguments.append(Argument(view.buffer, view.offset * view.element.bytes))
    return key, arguments


def generate(key: Kernel, name: str, target: Target) -> Generated:
    """Traces the function for a key that `abstract` returned."""
    builder = KernelBuilder(name, target, key)
    key.emit(builder)
    builder.return_(0)
    if key.hoists_addresses and any(builder.extra_parameters):
        hoist_invariants(builder.function)
    if isinstance(target.isa, Microcontroller):
        # With the DSP extension, the integer loops that matter are assembly.
        unroll_short_loops(builder.function, only_floats="dsp" in target.isa.features)
    return Generated(builder.finish(), tuple(builder.extra_parameters))


def compute_dim(dim: Dim, value_of: Callable[[Symbol], Value]) -> Index:
    """Emits the arithmetic that evaluates a symbolic dimension."""
    total: Index = 0
    for symbols, factor in terms_of(dim):
        term: Index = factor
        for symbol in symbols:
            term = term * value_of(symbol)
        total = total + term
    return total


class KernelBuilder(Builder):
    """A function builder that adds views, symbolic dimensions and the range of rows to compute."""

    def __init__(self, name: str, target: Target, key: Kernel) -> None:
        super().__init__(name)
        self.target, self.isa, self.options = target, target.isa, target.options
        self.strict = target.options.strict
        self.function.has_masks, self.function.tuning = target.isa.has_masks, target.isa.tuning
        self._buffers: dict[Tensor | int, Pointer] = {}
        for parameter_name, view in _named_views(key):
            if view.buffer not in self._buffers:
                self._buffers[view.buffer] = Pointer(
                    self.parameter(parameter_name, view.element.pointer)
                )
        self.start = self.parameter("start", INDEX)
        self.stop = self.parameter("stop", INDEX)
        self.is_part = False
        #: The key None stands for the pointer through which faults are reported.
        self.extra_parameters: dict[Symbol | None, Value] = {}

    def _extra(self, symbol: Symbol | None) -> Value:
        if symbol not in self.extra_parameters:
            name_and_type = ("length", INDEX) if symbol else ("fault", I64.pointer)
            self.extra_parameters[symbol] = self.parameter(*name_and_type)
        return self.extra_parameters[symbol]

    def size(self, dim: Dim) -> Index:
        """Returns a dimension as an index: a Python int if static, and otherwise a value."""
        return dim if isinstance(dim, int) else compute_dim(dim, self._extra)

    def offsets_from(self, first: Pointer) -> Callable[[Dim], Pointer]:
        """Returns a function that adds offsets to `first`, and reuses their symbolic parts.

        An address is valid only in the block that first asked for it, and in those inside that.
        """
        bases: dict[Dim, Pointer] = {}

        def address(offset: Dim) -> Pointer:
            constant = dict(terms_of(offset)).get((), 0)
            if (symbolic := offset - constant) not in bases:
                bases[symbolic] = first + self.size(symbolic)
            return bases[symbolic] + constant

        return address

    def pointer(self, view: View, position: Sequence[Index] = ()) -> Pointer:
        """Returns the address of the element at `position`, given for the leading axes."""
        address = self._buffers[view.buffer].to(view.element) + self.size(view.offset)
        for index, stride in zip(position, view.strides, strict=False):
            if stride != 0:
                address += index * self.size(stride)
        return address

    def row_pointers(self, view: View, position: Sequence[Index], count: int) -> list[Pointer]:
        """Returns the addresses at `position` and in the following rows of the first axis."""
        first = self.pointer(view, position)
        return [first + row * self.size(view.strides[0]) for row in range(count)]

    def advance(self, view: View, elements: Index) -> None:
        """Offsets every view of this view's buffer by `elements`, for the rest of the kernel."""
        self._buffers[view.buffer] += elements

    @contextmanager
    def part(self, start: Value, stop: Value, shifts: Mapping[View, Index]) -> Iterator[None]:
        """Inlines one kernel in another, with its own row range and some views offset."""
        outer = self.start, self.stop, dict(self._buffers)
        self.start, self.stop, self.is_part = start, stop, True
        for view, elements in shifts.items():
            self.advance(view, elements)
        yield
        self.start, self.stop, self._buffers = outer
        self.is_part = False

    def fail(self, *numbers: Index) -> None:
        """Returns an error status, with numbers for the enclosing `Failing`'s message."""
        for place, number in enumerate(numbers):
            (Pointer(self._extra(None)) + place).store(self.index(number).to(I64))
        self.return_(1)

    def unravel(self, flat: Index, shape: Sequence[Dim]) -> list[Index]:
        """Converts a flat row-major index to a position, like `np.unravel_index`."""
        position: list[Index] = [0] * len(shape)
        varying_axes = [axis for axis, dim in enumerate(shape) if dim != 1]
        for axis in reversed(varying_axes[1:]):
            length = self.size(shape[axis])
            position[axis], flat = self.index(flat) % length, self.index(flat) // length
        if varying_axes:
            position[varying_axes[0]] = flat
        return position

    @contextmanager
    def nest(self, shape: Sequence[Dim], *, ranged: bool = False) -> Iterator[list[Index]]:
        """Opens a loop for each axis. If `ranged`, the first covers only the row range."""
        bounds: list[tuple[Index, Index]] = [(0, self.size(dim)) for dim in shape]
        if ranged:
            bounds[0] = (self.start, self.stop)
        with ExitStack() as loops:
            yield [loops.enter_context(self.loop(*bound)) for bound in bounds]

    def sweep(self, start: Index, stop: Index, *sizes: int) -> Iterator[tuple[Index, int]]:
        """Strip-mines a loop: yields the start and static size of each tile, inside its loop.

        Tiles have the first of `sizes`. A static remainder is one more tile. A dynamic remainder is
        covered by loops for the other sizes in order, and finally by single elements. The caller's
        body is traced once for each size.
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
        """Sweeps an axis by up to `most` vectors at a time, or by elements if scalar."""
        return self.sweep(0, self.size(length), *((most * lanes, lanes) if lanes > 1 else (1,)))
