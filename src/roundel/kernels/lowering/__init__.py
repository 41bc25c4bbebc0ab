"""Lowers each operator to kernels. The folders mirror the families in `ops`.

Start with `registry.py`, and then `nn/convolution.py`. A composite operator becomes several simple
kernels over scratch buffers.
"""

import importlib
import pkgutil

from roundel.kernels.lowering.registry import EXPRESSIONS, RULES, Layouts, LoweringContext

__all__ = ["EXPRESSIONS", "RULES", "Layouts", "LoweringContext"]

# A rule registers itself, so a new family needs no mention here.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
