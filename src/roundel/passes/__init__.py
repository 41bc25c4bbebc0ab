"""Rewrites graphs: optimization, legalization for TFLite, and editing.

Start at `pipeline`, which chooses and runs passes. `engine` has the rewrite driver and the pattern
matcher, `rules` the rewrites, and `layout` transpose sinking. `legalization` prepares a model for
LiteRT, and `surgery` cuts, resizes and partitions models.
"""
