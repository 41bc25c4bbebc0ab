"""Holds the kernels that prepare a hybrid layer's input, one row (a token) at a time.

`passes` runs several of them on a few rows while those are in the L1 cache. `means` finds a norm's
statistics, `hadamard` rotates the rows, and `quantize` rounds them to eight bits.
"""
