"""Writes the JavaScript module that runs packages for wasm32, as a folder that npm can install."""

import json
from importlib.metadata import version
from pathlib import Path

from roundel.errors import OptionError
from roundel.files import PathLike, write_files

_SOURCES = Path(__file__).with_name("web")
_ENTRY, _DECLARATIONS = "roundel.js", "roundel.d.ts"


def write_module(folder: PathLike) -> list[str]:
    """Writes all the files or none, and returns their names. It replaces only an earlier copy."""
    files = {path.name: path.read_bytes() for path in sorted(_SOURCES.iterdir())}
    manifest = {
        "name": "roundel",
        "version": version("roundel"),
        "description": "Runs neural networks that Roundel has compiled for WebAssembly",
        "license": "Apache-2.0",
        "private": True,
        "type": "module",
        "exports": {".": {"types": f"./{_DECLARATIONS}", "default": f"./{_ENTRY}"}},
        "types": f"./{_DECLARATIONS}",
        "sideEffects": False,
    }
    files["package.json"] = f"{json.dumps(manifest, indent=2)}\n".encode()
    taken = [name for name in files if Path(folder, name).exists()]
    if taken and _DECLARATIONS not in taken:
        raise OptionError(
            f"the module would replace {Path(folder, taken[0])}",
            remedy=f"give it a folder of its own, such as {Path(folder, 'roundel')}",
        )
    write_files(folder, {name: [content] for name, content in files.items()})
    return list(files)
