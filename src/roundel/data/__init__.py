"""Samples for calibration and comparison, streamed from wherever users keep them."""
