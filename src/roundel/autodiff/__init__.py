"""Differentiates graphs by reverse-mode automatic differentiation, for training and quantization.

`reverse_mode.py` is the driver, which chains the operators' own `vjp` rules. `backward_pass.py`
runs what the driver builds in NumPy, on the recorded values of a forward pass.
"""
