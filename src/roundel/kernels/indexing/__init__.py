"""Kernels whose addresses depend on their data."""
