"""Declares the layers of neural networks: convolutions, matmuls, pools, norms and attention."""
