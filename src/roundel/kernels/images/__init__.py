"""Holds pooling, resizing, and the sliding window over padded images that convolutions use too."""
