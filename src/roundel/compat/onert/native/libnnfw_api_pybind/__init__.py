"""The names in onert's extension module."""

from roundel.compat.onert.native.libnnfw_api_pybind import exception, infer
from roundel.compat.onert.native.libnnfw_api_pybind.infer import (
    nnfw_session,
    prepare_config,
    tensorinfo,
)

__all__ = ["exception", "infer", "nnfw_session", "prepare_config", "tensorinfo"]
