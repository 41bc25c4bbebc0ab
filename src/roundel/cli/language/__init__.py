"""Holds the commands that generate text with a language model."""
