"""Records whole functions of Thumb assembly, for inner loops that need every register.

A C compiler cannot be asked for all of them, and some builds keep one as a frame pointer. A
routine saves what it uses and so works with any compiler at any level of optimization.

No routine touches r9. It is the procedure call standard's platform register, which firmware may
reserve (-ffixed-r9) and read in interrupt handlers, and no macro says whether it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeAlias


class Register(NamedTuple):
    bank: str
    number: int


R = tuple(Register("r", number) for number in range(13))
SP, LR, PC = (Register("r", number) for number in (13, 14, 15))
PLATFORM_REGISTER = R[9]
#: The core registers that a routine may use, in rising order.
ALLOCATABLE = tuple(register for register in (*R, LR) if register != PLATFORM_REGISTER)
#: The immediate offsets that a load or store of a core register can have.
CORE_REACH = range(4096)
#: Helium's vectors.
Q = tuple(Register("q", number) for number in range(8))


class Address(NamedTuple):
    """A memory operand at an offset in bytes, or a gather at a vector of offsets."""

    base: Register
    offset: int | Register = 0
    #: Whether the base is updated to that address (pre-indexing).
    writeback: bool = False


class PostIndexed(NamedTuple):
    """A memory operand whose base then advances. A register list sets the step itself."""

    base: Register
    step: int | None = None


class Shifted(NamedTuple):
    register: Register
    kind: str
    bits: int


class Label(NamedTuple):
    """The target of a loop's backward branch, or of a forward one."""

    number: int
    is_ahead: bool = False


class Condition(NamedTuple):
    name: str


#: A frozenset is a list of registers, which go to and from memory in the order of their numbers.
Operand: TypeAlias = (
    Register | Address | PostIndexed | Shifted | Label | Condition | frozenset[Register] | int
)


class Instruction(NamedTuple):
    mnemonic: str
    operands: tuple[Operand, ...]


class Routine(NamedTuple):
    """A function whose arguments arrive in r0 to r3. Equal routines are printed once."""

    stem: str
    purpose: str
    parameters: tuple[str, ...]
    lines: tuple[Instruction | Label, ...]


_SAVED = frozenset(R[4:12])
#: The halves of q4 to q7.
_SAVED_VECTORS = frozenset(Register("d", number) for number in range(8, 16))


class Assembler:
    """Builds a routine. Calling the assembler records an instruction."""

    def __init__(self, stem: str, purpose: str, *parameters: str) -> None:
        self._head = stem, purpose, parameters
        self._lines: list[Instruction | Label] = []
        self._labels = count(1)

    def __call__(self, mnemonic: str, *operands: Operand) -> None:
        self._lines.append(Instruction(mnemonic, operands))

    def finish(self) -> Routine:
        """Returns the routine, with a prologue and an epilogue for the callee-saved registers."""
        used = {r for line in self._lines for r in _registers_in(line)}
        assert PLATFORM_REGISTER not in used, self._head
        saved = (_SAVED & used) | {LR}
        body = self._lines
        if not used.isdisjoint(Q[4:]):
            push, pop = (Instruction(name, (_SAVED_VECTORS,)) for name in ("vpush", "vpop"))
            body = [push, *body, pop]
        ends = Instruction("push", (saved,)), Instruction("pop", (saved - {LR} | {PC},))
        return Routine(*self._head, (ends[0], *body, ends[1]))

    def label(self) -> Label:
        label = Label(next(self._labels))
        self._lines.append(label)
        return label

    @contextmanager
    def skipped_if(self, condition: str) -> Iterator[None]:
        """Records instructions that are branched over if the flags meet the condition."""
        label = Label(next(self._labels), is_ahead=True)
        self(f"b{condition}", label)
        yield
        self._lines.append(label)

    def constant(self, register: Register, number: int) -> None:
        high, low = divmod(number % 2**32, 2**16)
        self("movw", register, low)
        if high:
            self("movt", register, high)

    def offset(self, result: Register, source: Register, distance: int) -> None:
        """Sets result = source + distance, without touching the flags or another register."""
        size = abs(distance)
        # Beyond twelve bits, an immediate is one byte at any place.
        parts = [size & 0xFFF, *(size & (0xFF << place) for place in (12, 20, 28))]
        for part in filter(None, parts):
            self("add" if distance > 0 else "sub", result, source, part)
            source = result
        if source != result:
            self("mov", result, source)

    @contextmanager
    def repeat(self, counter: Register, iterations: int | None = None) -> Iterator[None]:
        """Records a loop that runs at least once. Without `iterations`, the counter has them."""
        if iterations == 1:
            yield
            return
        if iterations is not None:
            self.constant(counter, iterations)
        top = self.label()
        yield
        self("subs", counter, counter, 1)
        self("bne", top)

    def pieces(self, length: int, size: int, counter: Register) -> Iterator[int]:
        """Yields the size inside a loop over whole pieces, and then any remainder."""
        if length >= size:
            with self.repeat(counter, length // size):
                yield size
        if length % size:
            yield length % size

    @contextmanager
    def low_overhead_loop(self, iterations: Register | int) -> Iterator[None]:
        """Records an Armv8.1-M low-overhead loop, which counts in lr."""
        if isinstance(iterations, Register):
            self("dls", LR, iterations)
        else:
            # DLS only copies the count to lr, so a constant can go there directly.
            self.constant(LR, iterations)
        top = self.label()
        yield
        self("le", LR, top)

    @contextmanager
    def tail_predicated_loop(self, elements: Register, bits: int = 32) -> Iterator[None]:
        """Records a low-overhead loop over a vector at a time, with a predicated tail."""
        self(f"dlstp.{bits}", LR, elements)
        top = self.label()
        yield
        self("letp", LR, top)

    def load_words(
        self, registers: Sequence[Register], source: Register, *, writeback: bool = True
    ) -> None:
        """Loads registers in rising order. With `writeback` the source advances past them."""
        assert list(registers) == sorted(registers)
        if len(registers) == 1:
            self("ldr", registers[0], PostIndexed(source, 4) if writeback else Address(source))
        else:
            self("ldm", PostIndexed(source) if writeback else source, frozenset(registers))


class Cursor:
    """A pointer whose distance from an origin is known while the code is recorded."""

    def __init__(self, assembler: Assembler, register: Register, reach: range) -> None:
        """`reach` holds the offsets that the loads or stores can have."""
        self._assembler = assembler
        self.register = register
        self._reach = reach
        self._position = 0

    def near(self, position: int) -> Address:
        """Returns the operand for a position, moving the pointer only if that is out of reach."""
        if position - self._position not in self._reach:
            self.go(position)
        return Address(self.register, position - self._position)

    def at(self, position: int) -> Address:
        """Returns a pre-indexed operand, so that a long walk of short steps costs nothing."""
        address, self._position = self.near(position), position
        return address._replace(writeback=address.offset != 0)

    def then(self, position: int) -> PostIndexed:
        """Accesses the current position, and moves to another by post-indexing."""
        step, self._position = position - self._position, position
        return PostIndexed(self.register, step)

    def go(self, position: int) -> None:
        self._assembler.offset(self.register, self.register, position - self._position)
        self._position = position

    def next_origin(self, position: int) -> None:
        """Moves to the origin of a loop's next iteration."""
        self.go(position)
        self._position = 0


def _registers_in(item: object) -> Iterator[Register]:
    if isinstance(item, Register):
        yield item
    elif isinstance(item, tuple | frozenset):
        for part in item:
            yield from _registers_in(part)
