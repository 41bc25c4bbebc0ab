"""Provides onert's Python API: `from roundel.compat import onert` replaces `import onert`."""

from roundel.compat.onert import experimental, infer
from roundel.compat.onert.native.libnnfw_api_pybind import tensorinfo
from roundel.compat.onert.native.libnnfw_api_pybind.exception import OnertError

__all__ = ["OnertError", "experimental", "infer", "tensorinfo"]
