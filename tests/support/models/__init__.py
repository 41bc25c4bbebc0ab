"""Builds the models that tests share. Most are made with `tests.support.sketch`."""
