"""Encodes a model's matrices as GGML blocks (q4_0, q8_0) or binary codes (BCQ).

Activations stay float. Start at `pipeline.py`, which lists the stages.
"""
