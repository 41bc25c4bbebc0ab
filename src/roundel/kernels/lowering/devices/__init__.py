"""Lowering candidates for particular devices, with a file for each family."""
