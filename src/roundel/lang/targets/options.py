"""Defines the compile options, and the target that pairs them with an instruction set."""

from dataclasses import dataclass, replace
from typing import Any

from roundel.lang.targets.base import Isa


@dataclass(frozen=True)
class CompileOptions:
    """The choices that shape generated code and do not follow from the instruction set."""

    #: The most threads that share a kernel.
    threads: int = 1
    #: Whether float matrix products use `Isa.bfloat_dot`.
    bfloat16: bool = False
    #: Whether float layers with constant weights multiply and accumulate in float16.
    float16: bool = False
    #: Whether float results must be the same bits on every target, as `reference.strict` has them.
    strict: bool = False
    #: Whether memory is scarce. Buffers are then dense, and no scratch is to exceed `cache_bytes`.
    minimize_ram: bool = False
    #: Whether other weights may replace these, so that the code should depend little on them.
    any_weights: bool = False
    #: The working set that tiling aims for, which is the size of the L1 data cache on a host.
    cache_bytes: int = 32 << 10
    #: What the address of every buffer is a multiple of.
    alignment: int = 64


@dataclass(frozen=True)
class Target:
    """An instruction set and the options to compile for it with."""

    isa: Isa
    options: CompileOptions = CompileOptions()

    @property
    def has_fast_vectors(self) -> bool:
        """Whether it has SIMD, and memory to spare for scratch and unrolled code."""
        return self.isa.lanes > 1 and not self.options.minimize_ram

    def with_options(self, **changes: Any) -> "Target":
        return Target(self.isa, replace(self.options, **changes))

    def with_plain_sums(self) -> "Target":
        """Returns the target for a float product that must not use Winograd's inner product."""
        return Target(replace(self.isa, has_separate_adders=False), self.options)

    def with_strict_floats(self, strict: bool) -> "Target":
        return self.with_options(strict=True, bfloat16=False, float16=False) if strict else self
