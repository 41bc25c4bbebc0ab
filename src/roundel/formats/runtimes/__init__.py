"""Describes what LiteRT and tflite-micro compute correctly. Tests check it against both.

Each declaration in `ops` gives its supported types and ranks. This package adds the finer checks.
"""

from roundel.formats.runtimes.litert import LITERT
from roundel.formats.runtimes.micro import MICRO
from roundel.formats.runtimes.runtime import Runtime

__all__ = ["LITERT", "MICRO", "Runtime"]
