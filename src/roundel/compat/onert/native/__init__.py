"""Mirrors the path by which programs import onert's errors and its lower-level session."""
