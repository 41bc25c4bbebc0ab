"""Exports a model and verifies it under QEMU, for the firmware benchmarks."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import roundel


def verified(model: Path | roundel.Model, target: str, **options: Any) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        return roundel.export(model, folder, target, verify=True, **options)
