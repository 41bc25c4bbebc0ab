"""Quantizes what passes between graphs and between runs: loops, branches, signatures and state.

`junctions` finds the values that several graphs share, and `cells` the recurrent cells and the
tensors that need one scale. `boundaries` gives those their types and scales. The other modules
decide what calibration observes, and keep shared weights shared.
"""
