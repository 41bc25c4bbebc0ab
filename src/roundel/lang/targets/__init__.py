"""Describes the instruction sets that kernels can be generated for, and the compile options.

Start with `Isa` in `base.py`. A `Target` is an `Isa` paired with `CompileOptions`.
"""

import importlib
import pkgutil

from roundel.lang.targets.base import Isa
from roundel.lang.targets.options import CompileOptions, Target
from roundel.lang.targets.registry import DEVICES, TARGETS, register_device, register_host

__all__ = [
    "BUILT_IN_NAMES",
    "DEVICES",
    "TARGETS",
    "CompileOptions",
    "Isa",
    "Target",
    "register_device",
    "register_host",
]

# Instruction sets register themselves, so a new one needs no mention here.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

#: The targets that every process has.
BUILT_IN_NAMES = frozenset(TARGETS)
