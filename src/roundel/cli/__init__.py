"""Implements the command line: `main` dispatches to one module for each command.

Commands import what they need as they run, so that `--help` appears at once.
"""
