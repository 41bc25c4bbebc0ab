"""Holds the kernels that combine values along an axis: reduce, scan, argmax and softmax."""
