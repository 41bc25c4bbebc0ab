"""Lowering rules for elementwise arithmetic, conversions and reductions."""
