"""Holds the formulas of epilogues: float functions, fixed point, casts and requantization."""
