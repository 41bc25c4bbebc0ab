"""Gives damaged files to every reader. `docs/fuzzing.md` says how to run it."""
