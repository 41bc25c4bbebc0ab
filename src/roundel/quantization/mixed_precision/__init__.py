"""Chooses the layers that get a wider type: by name, by pattern, or by a search."""
