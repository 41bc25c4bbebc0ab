"""Holds the two-pass GEMM for Cortex-M4 and M55, for all but plain int8 layers.

A microkernel in assembly leaves a tile's raw int32 sums in scratch, and an epilogue in the kernel
language finishes them. So one inner loop serves 16x8 layers, hybrid layers, 4-bit weights and the
products of two activations, and elementwise operators can be fused after each.
"""
