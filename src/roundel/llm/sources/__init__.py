"""Reads the settings and tensors of language models from files. `base.py` has the interface."""
