"""Implements ONE's other quantizer commands: requantization, fake quantization and QDQ import."""
