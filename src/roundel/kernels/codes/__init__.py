"""Kernels for weights that stay in their few bits: GGML's blocks, and binary codes."""
