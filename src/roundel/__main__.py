"""Runs the command line, for `python -m roundel`."""

from roundel.cli.main import main

main()
