"""Holds what the benchmark scripts share: command lines, models, data and instruction counting."""
