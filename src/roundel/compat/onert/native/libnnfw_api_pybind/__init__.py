"""Mirrors the names in onert's extension module."""

from roundel.compat.onert.native.libnnfw_api_pybind import exception, experimental, infer
from roundel.compat.onert.native.libnnfw_api_pybind.experimental import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    trainable_ops,
    traininfo,
)
from roundel.compat.onert.native.libnnfw_api_pybind.infer import (
    nnfw_session,
    prepare_config,
    tensorinfo,
)

__all__ = [
    "exception",
    "experimental",
    "infer",
    "loss",
    "loss_reduction",
    "lossinfo",
    "nnfw_session",
    "optimizer",
    "prepare_config",
    "tensorinfo",
    "trainable_ops",
    "traininfo",
]
