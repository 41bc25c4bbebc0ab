"""Finds the weights that can be trained, their layers, and the copies that graphs share."""
