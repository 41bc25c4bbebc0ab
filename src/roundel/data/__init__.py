"""Samples for a model's inputs, streamed from wherever and however users keep them."""

from roundel.data.dataset import Dataset, Sample
from roundel.data.description import Description
from roundel.data.request import Data, as_validation, for_model
from roundel.data.sources import open_data

__all__ = ["Data", "Dataset", "Description", "Sample", "as_validation", "for_model", "open_data"]
