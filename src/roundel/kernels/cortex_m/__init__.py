"""Holds the int8 convolutions for Cortex-M: SMLAD on the M4's DSP extension, Helium on the M55.

Their inner loops need every register, so they are whole functions of assembly (`lang.assembly`).
`im2col` and `channel_planes` are the loops that call them, and `requantize` is their epilogue.
`load_scheduler` groups the M4's loads, which are cheaper in runs.
"""
