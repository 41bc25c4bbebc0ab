"""Declares the RNN, GRU, LSTM and SVDF operators, which keep a state between steps and runs.

Start with `sequence`, which has the loop over time.
"""
