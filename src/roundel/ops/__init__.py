"""Declares every operator once: its inputs, options, checks, shape rule, NumPy meaning and traits.

Start with `core.declaration`, whose `Operator` documents all that a declaration can say.

- `core` has what declarations are written with, and the graph builder, linking and shape inference.
- `nn`, `math`, `tensor`, `recurrent`, `signal`, `vision` and `control` have the operators, a file
  per family.
- `composite` has the operators that are defined by others, and inlined when a graph is linked.
- `numerics` has the bit-exact arithmetic of quantized operators.
"""

import importlib
import pkgutil

from roundel.ops.core.declaration import Operator
from roundel.ops.core.registry import OPERATORS, bind, declaration_of, make_node

__all__ = ["OPERATORS", "Operator", "bind", "declaration_of", "make_node"]

# A declaration registers itself, so a new family needs no mention here.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
