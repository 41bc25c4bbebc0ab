"""Collects activation statistics from samples: ranges for scales, and Hessians for GPTQ.

Start at `collect.py` for the ranges, and at `moments.py` for the Hessians.
"""
