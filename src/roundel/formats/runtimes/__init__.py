"""What the other runtimes of TFLite files compute correctly. Tests hold this to their wheels."""

from roundel.formats.runtimes.litert import LITERT
from roundel.formats.runtimes.micro import MICRO
from roundel.formats.runtimes.runtime import Runtime

__all__ = ["LITERT", "MICRO", "Runtime"]
