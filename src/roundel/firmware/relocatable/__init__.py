"""Builds relocatable images: a model's code and weights in one file, which one loader runs."""
