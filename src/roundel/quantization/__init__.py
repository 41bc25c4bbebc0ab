"""Quantizes float models after training (PTQ), to integer types or to weight-only formats.

Start at `pipeline.py` for integer models, and at `weight_only/pipeline.py` for q4_0, q8_0 and
binary codes. Both round their weights with `gptq.py`.
"""
