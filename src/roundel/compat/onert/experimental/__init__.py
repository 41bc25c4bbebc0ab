"""Mirrors `onert.experimental`, which holds the training API."""

from roundel.compat.onert.experimental import train

__all__ = ["train"]
