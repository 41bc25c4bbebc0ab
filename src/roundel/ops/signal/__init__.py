"""Declares Fourier transforms, and the custom operators of tflite-micro's signal library."""
