"""The parts of the C printer, which aims for code that a person could have written.

`flow.py` simplifies a function, `statements.py` and `expressions.py` print it, and `prelude.py`
collects what must be declared first.
"""
