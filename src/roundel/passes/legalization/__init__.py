"""Legalization for TFLite: rewrites the nodes that its runtimes lack or miscompute."""

from roundel.passes.legalization.pipeline import for_litert, lacking, lacking_when_saved

__all__ = ["for_litert", "lacking", "lacking_when_saved"]
