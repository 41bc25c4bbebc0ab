"""`onert.experimental`."""

from roundel.compat.onert.experimental import train

__all__ = ["train"]
