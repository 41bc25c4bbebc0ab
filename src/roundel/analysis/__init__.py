"""Describes and measures models, for `roundel inspect` and `roundel bench`."""
