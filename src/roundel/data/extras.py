"""The packages that only some forms of data need."""

from importlib.util import find_spec

from roundel.errors import UnsupportedError


def expect_installed(module: str, package: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UnsupportedError(
            f"{purpose} needs the package {package}, which is not installed",
            remedy="add it with: pip install '.[data]' in Roundel's source folder",
        )
