"""Kernels that combine the values along an axis."""
