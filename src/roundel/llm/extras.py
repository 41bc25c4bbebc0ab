"""The packages that only language models need."""

from importlib.util import find_spec

from roundel.errors import UnsupportedError


def expect_installed(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UnsupportedError(
            f"language models need packages that are not installed: {', '.join(missing)}",
            remedy="add them with: pip install '.[llm]' in Roundel's source folder",
        )
