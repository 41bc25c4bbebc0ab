"""Holds the kernels for Fourier transforms and audio front ends."""
