"""Holds what tests share: `models` and `cases` build models, and the rest run and compare them."""
