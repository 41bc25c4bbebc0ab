"""Removes the transposes that a change of data layout (NCHW to NHWC) leaves in a graph.

Start at `transpose_sinking`, which has the algorithm. `regions` finds and costs the groups of
operators that it moves transposes across, `permutable` rewrites one such operator, and
`permutation` has the algebra of axis orders.
"""
