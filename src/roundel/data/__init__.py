"""Samples for a model's inputs, streamed from wherever and however users keep them."""

from roundel.data.dataset import Dataset, Sample
from roundel.data.request import Data
from roundel.data.sources import open_data

__all__ = ["Data", "Dataset", "Sample", "open_data"]
