"""Runs random models of many operators in every engine, and compares the results."""
