"""Defines the bit-exact arithmetic of quantized operators. Start with `fixed_point`."""
