"""Builds recurrent layers from other kernels.

One matmul projects the inputs of all time steps. A loop then runs, for each time step, a matmul
with the hidden state and an elementwise map of the gates. Where RAM is scarce, the loop projects
each step's inputs too.
"""
