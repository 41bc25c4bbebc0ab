"""Mirrors `onert.experimental.train`. Start at `session`."""

from roundel.compat.onert.experimental.train import losses, metrics, optimizer
from roundel.compat.onert.experimental.train.dataloader import DataLoader
from roundel.compat.onert.experimental.train.session import TrainSession as session  # noqa: N813
from roundel.compat.onert.native.libnnfw_api_pybind import traininfo

__all__ = ["DataLoader", "losses", "metrics", "optimizer", "session", "traininfo"]
