"""Dynamic quantization: int8 weights, and float activations that are quantized for each token."""
