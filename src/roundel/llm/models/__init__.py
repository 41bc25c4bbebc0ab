"""Describes the families of language models. Start at `table.py`, which has an entry for each."""
