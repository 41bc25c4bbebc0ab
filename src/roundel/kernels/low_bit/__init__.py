"""Matrix products with low-bit weights: GGML blocks and binary-coded quantization (BCQ)."""

import importlib
import pkgutil

# Microkernels register themselves, so a new instruction set needs no mention here.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
