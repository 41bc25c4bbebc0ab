"""Holds the machinery that all operators share.

Start with `declaration`, which defines `Operator`, and its `traits`. `builder` makes graphs.
`linking` and `inference` prepare and check whole graphs, with `shape_values` for shape arithmetic.
"""
