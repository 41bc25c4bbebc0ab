"""Matrices in few bits while all else stays float: GGML's blocks, and binary codes."""
