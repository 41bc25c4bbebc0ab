"""Dynamic quantization: activations get their scales at run time, so it needs no data."""
