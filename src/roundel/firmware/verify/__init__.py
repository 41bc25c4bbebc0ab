"""Verifies exported C: builds it, runs it in QEMU or on the host, and compares the outputs."""
