"""Measures Arm code without an Arm CPU: by instruction counts, and by pipeline models."""
