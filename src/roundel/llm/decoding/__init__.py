"""Holds the parts of the decoding loop, which `generation.py` and `predictor.py` put together."""
