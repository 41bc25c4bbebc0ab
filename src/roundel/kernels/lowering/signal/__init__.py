"""Lowering rules for Fourier transforms and the audio front end."""
