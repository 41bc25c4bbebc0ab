"""Keeps compiled programs, packed weights and slow-to-compute facts on disk, for later processes.

`cache` has the small entries, and `blobs` the large ones, which are mapped and so shared.
"""
