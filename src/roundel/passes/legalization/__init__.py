"""Legalizes a model for TFLite: rewrites the nodes that its runtimes lack or miscompute.

`formats/runtimes/` declares what LiteRT and tflite-micro compute correctly. A rule is tried only
on a node that one of them lacks, and `pipeline` refuses what LiteRT still lacks.
"""

from roundel.passes.legalization.pipeline import for_litert, lacking, lacking_when_saved

__all__ = ["for_litert", "lacking", "lacking_when_saved"]
