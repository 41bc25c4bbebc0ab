"""Loads samples for a model's inputs from arrays, images, audio, tables and Python iterables.

A `Dataset` is a stream of samples that can be iterated many times. Each source yields records,
which are split into samples and converted to the types of the model's inputs. Start at `open_data`
in `sources.py`.
"""

from roundel.data.dataset import Dataset, Sample
from roundel.data.description import Description
from roundel.data.request import Data, as_validation, for_model
from roundel.data.sources import open_data

__all__ = ["Data", "Dataset", "Description", "Sample", "as_validation", "for_model", "open_data"]
