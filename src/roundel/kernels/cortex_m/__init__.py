"""Holds the integer kernels for Cortex-M: SMLAD on the M4's DSP extension, Helium on the M55.

Their inner loops need every register, so they are whole functions of assembly (`lang.assembly`).
`im2col` and `channel_planes` are the loops that call them, and `requantize` is their epilogue.
`load_scheduler` groups the M4's loads, which are cheaper in runs. `tile_gemm` takes 16x8, hybrid
and 4-bit layers, and products of two activations.
"""
