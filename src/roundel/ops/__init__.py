"""Operator declarations: operands, options, checks, shape rule and meaning, a file per family.

Beside the families, these files serve them all:

- `declaration` says how an operator is declared, and `user` lets users declare their own.
- `checks`, `faults` and `shapes` have the shared checks, run-time errors and shape arithmetic.
- `activation`, `fixed_point`, `fixed_functions`, `curves`, `nearest` and `hybrid` have the
  arithmetic of quantized operators.
- `terms` and `window_gradients` are what derivatives are written in.
- `linking`, `inference` and `lengths` check whole graphs, and `builder` makes them.
"""

import importlib
import pkgutil

from roundel.ops.core.declaration import OPERATORS, Operator, bind, declaration_of, make_node

__all__ = ["OPERATORS", "Operator", "bind", "declaration_of", "make_node"]

# A declaration registers itself, so a new family needs no mention here.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
