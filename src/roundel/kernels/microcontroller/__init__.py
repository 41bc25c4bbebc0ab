"""Holds the convolutions for microcontrollers that are written in the kernel language.

They serve floats on Cortex-M4F and M55, and int8 on cores without SIMD, such as Cortex-M0 and RV32.
Other layers there use `ConvGemm`, with the microkernels in `gemm/microkernels/microcontroller`.
"""
