"""Reads and writes nnpackages: folders or zip archives of models that a manifest may connect."""
