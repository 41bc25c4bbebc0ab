"""Lowering rules for neural network layers."""
