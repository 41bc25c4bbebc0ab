"""Compares Roundel with PyTorch on small configurations of many architectures."""
