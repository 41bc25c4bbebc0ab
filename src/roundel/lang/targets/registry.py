"""Holds the targets by name. Each instruction set registers itself from its own file."""

from roundel.lang.targets.base import PORTABLE, Isa
from roundel.lang.targets.options import CompileOptions, Target

#: The targets that the JIT compiles for, the fastest first.
TARGETS: dict[str, Target] = {}
#: The microcontrollers that C can be exported for.
DEVICES: dict[str, Target] = {}

_DEVICE_OPTIONS = CompileOptions(minimize_ram=True, cache_bytes=4 << 10, alignment=8)


def register_host(isa: Isa) -> Isa:
    """Adds a target for the JIT, which takes the one of highest `rank` that the CPU can run."""
    TARGETS[isa.name] = Target(isa)
    ranked = sorted(TARGETS.items(), key=lambda item: -item[1].isa.rank)
    TARGETS.clear()
    TARGETS.update(ranked)
    return isa


def register_device(isa: Isa, options: CompileOptions = _DEVICE_OPTIONS) -> Isa:
    """Adds a target for exported C, which by default is compiled for little RAM."""
    DEVICES[isa.name] = Target(isa, options)
    return isa


register_host(PORTABLE)
#: Scalar C for any microcontroller, and the base of those that have no vector unit.
ANY_DEVICE = register_device(Isa("portable", unroll_budget=8))
