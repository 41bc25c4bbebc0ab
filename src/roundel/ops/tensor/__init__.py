"""Declares the operators that reshape, slice, join, index and create tensors.

Start with `base`, which has their base classes.
"""
