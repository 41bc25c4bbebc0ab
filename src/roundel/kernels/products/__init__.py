"""Convolutions and matrix products, and the cost models that choose among their forms."""
