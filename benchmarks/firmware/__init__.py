"""Benchmarks of exported firmware, under QEMU."""
