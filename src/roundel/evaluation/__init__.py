"""Measures and compares models on data: activation probes, error metrics and an HTML report."""
