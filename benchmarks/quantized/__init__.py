"""The samples and the rivals of the benchmark of quantized networks."""
