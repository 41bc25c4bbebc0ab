"""Declares the operators of detectors and image warping that Circle lacks."""
