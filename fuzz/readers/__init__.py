"""Fuzzes every file reader by mutating valid seed files. `docs/fuzzing.md` says how to run it."""
