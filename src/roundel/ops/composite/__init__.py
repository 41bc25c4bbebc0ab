"""Declares the operators that are defined by others, and inlines them. Start with `base`.

`padding`, `windows` and `convolution` have the decompositions that the ONNX reader shares.
"""
