"""Runs graph rewrites, in the manner of MLIR's greedy pattern rewrite driver.

A rule (declared in `registry`) is a function of one operator and an `editor.Editor`. It matches
producers and constants (`matcher`), adds nodes, and returns what replaces the operator's outputs,
or declines with a reason. `driver` applies rules until none applies.
"""
