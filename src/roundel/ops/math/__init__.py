"""Declares elementwise arithmetic, comparisons, conversions and reductions.

Start with `elementwise`, which has the base classes.
"""
