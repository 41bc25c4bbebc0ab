"""A vector math library in the kernel language: exp, log, sin and the like, by polynomials.

Kernels inline these functions, so that no target needs C's libm. The reference runs the same ones
through `lang.interpreter` where float results must be the same bits everywhere.
"""
