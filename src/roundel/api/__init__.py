"""Implements the public Python API, which `roundel` re-exports and `docs/api.md` lists.

Each module checks its arguments and calls the package that does the work. Start at `model`.
"""
