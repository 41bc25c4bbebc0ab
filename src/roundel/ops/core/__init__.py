"""Holds the machinery that all operators share.

Start with `declaration`, which defines `Operator`, and its `traits`. `registry` finds a node's
declaration, and `builder` makes graphs. `linking` and `inference` prepare and check whole graphs,
with `shape_values` for shape arithmetic.
"""
