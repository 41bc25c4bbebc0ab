"""Schedules the loads of straight-line Cortex-M4 assembly, and allocates their registers.

A run of N loads takes N + 1 cycles, since each overlaps the one before it. So when an instruction
needs a value, it is loaded with as many of the values that follow as there are free registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from roundel.lang.assembly import (
    Address,
    Assembler,
    Instruction,
    Operand,
    PostIndexed,
    Register,
    Shifted,
)

_VIRTUAL = "virtual"


class LoadScheduler(Assembler):
    """Records a basic block whose operands may be virtual registers.

    A load stays below any instruction that has its base as the first operand. It may pass a store,
    even one that updates its base.
    Loads from one base are made in the order of their first uses.
    """

    def __init__(self) -> None:
        super().__init__("", "")
        self._sources: dict[Register, tuple[str, Address] | None] = {}

    def load(self, address: Address, mnemonic: str = "ldr") -> Register:
        """Returns a virtual register that is loaded by the time of its first use, if it has one."""
        register = self.temporary()
        self._sources[register] = mnemonic, address
        return register

    def temporary(self) -> Register:
        register = Register(_VIRTUAL, len(self._sources))
        self._sources[register] = None
        return register

    def emit(self, a: Assembler, pool: Sequence[Register]) -> None:
        lines = [line for line in self._lines if isinstance(line, Instruction)]
        assert len(lines) == len(self._lines), "a basic block has no labels"
        first_use: dict[Register, int] = {}
        last_use: dict[Register, int] = {}
        for place, line in enumerate(lines):
            for register in filter(self._sources.__contains__, map(_register_in, line.operands)):
                assert register is not None
                first_use.setdefault(register, place)
                last_use[register] = place
        waiting, free = list(reversed(first_use)), set(pool)
        assigned: dict[Register, Register] = {}
        for place, line in enumerate(lines):
            starts_run = bool(waiting) and first_use[waiting[-1]] == place
            run: list[tuple[str, Register, Address]] = []
            while starts_run and waiting and free:
                source, passed = self._sources[waiting[-1]], lines[place : first_use[waiting[-1]]]
                if source and any(other.operands[0] == source[1].base for other in passed):
                    break
                # Loads into the low registers have short encodings.
                assigned[waiting.pop()] = register = min(free)
                free.remove(register)
                if source:
                    run.append((source[0], register, source[1]))
            # A load that updates its base does not overlap the next, so those go last.
            updated = {address.base for *_, address in run if address.writeback}
            for load in sorted(run, key=lambda load: load[2].base in updated):
                a(*load)
            assert not waiting or first_use[waiting[-1]] > place, "too few registers"
            a(line.mnemonic, *(_renamed(operand, assigned) for operand in line.operands))
            free.update(assigned.pop(v) for v in list(assigned) if last_use[v] == place)


@contextmanager
def scheduled(a: Assembler, pool: Sequence[Register]) -> Iterator[LoadScheduler]:
    """Records a basic block, and adds it to `a` with its virtual registers taken from `pool`."""
    block = LoadScheduler()
    yield block
    block.emit(a, pool)


def _register_in(operand: Operand) -> Register | None:
    if isinstance(operand, Address | PostIndexed | Shifted):
        return operand[0]
    return operand if isinstance(operand, Register) else None


def _renamed(operand: Operand, names: dict[Register, Register]) -> Operand:
    if isinstance(operand, Address | PostIndexed):
        return operand._replace(base=names.get(operand.base, operand.base))
    if isinstance(operand, Shifted):
        return operand._replace(register=names.get(operand.register, operand.register))
    return names.get(operand, operand) if isinstance(operand, Register) else operand
