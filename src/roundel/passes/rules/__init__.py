"""Declares the rewrite rules, with a module for each family. docs/passes.md lists them."""

import importlib
import pkgutil

# A rewrite registers itself, so a new family needs no mention here.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
