"""Lowers the operators in `ops.vision`."""
