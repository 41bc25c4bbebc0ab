"""Holds the matmuls for weight-only quantization, which never dequantize the whole matrix.

The `ggml_*` modules multiply the blocks of `ir.ggml_blocks` by int8 dot products, and so too the
blockwise weights of `ir.blockwise`. The `blockwise_*` modules dequantize those for float arithmetic
and for lookups. The `bcq_*` modules multiply binary-coded (BCQ) weights by lookup tables, as in
LUT-GEMM, except the `bcq_int8_*` ones, which expand them for the int8 dot products.
"""

import importlib
import pkgutil

# Microkernels register themselves, so a new instruction set needs no mention here.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
