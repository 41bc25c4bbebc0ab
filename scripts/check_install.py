"""Installs Roundel as its users do, into clean environments outside the checkout, and tries it.

    python scripts/check_install.py [--python PATH]...

For each Python it installs a built wheel and the checkout's git URL, with and without the extras.
The URL gives the last commit. It needs uv and git, and takes some minutes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
#: The bytes by which Roundel recognizes ONNX: a version, and the tag of the producer's name.
ONNX_START = b"\x08\x09\x12\x00"
WRITE_ONNX = """
import onnx
header = '<ir_version: 9, opset_import: ["": 20]>'
graph = "g (float[1,8,8,1] x) => (float[1,8,8,1] y) { y = Relu(x) }"
onnx.save(onnx.parser.parse_model(header + graph), "relu.onnx")
"""
WRITE_IMAGE = "from PIL import Image; Image.new('L', (8, 8)).save('blank.png')"
IMPORT_EXTRAS = "import huggingface_hub, jinja2, safetensors, tokenizers, ziglang"
PRINT_VERSION = "import sys; print(list(sys.version_info[:3]))"
#: The first Python for which pyproject.toml leaves out h5py and the peers.
FEWER_WHEELS_FROM = 3, 15


def run(*command: str | Path, status: int = 0, **options: object) -> str:
    """Returns standard output, or standard error if the command is meant to fail."""
    done = subprocess.run(command, capture_output=True, text=True, **options)  # type: ignore[call-overload]
    expect(done.returncode == status, f"{command} gave {done.returncode}:\n{done.stderr}")
    return str(done.stderr if status else done.stdout)


def expect(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


class Environment:
    """A new virtual environment, whose programs run in an empty folder with no compiler."""

    def __init__(self, folder: Path, python: str, installer: str) -> None:
        options = ["--seed"] if installer == "pip" else []
        run("uv", "venv", "--python", python, folder / "venv", *options)
        self.folder, self._installer = folder, installer
        self._programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        self.version = tuple(json.loads(self.run("python", "-c", PRINT_VERSION)))

    def install(self, requirement: str) -> None:
        python = self._programs / "python"
        if self._installer == "pip":
            run(python, "-m", "pip", "install", "--no-compile", requirement)
        else:
            run("uv", "pip", "install", "--python", python, requirement)

    def run(self, name: str, *arguments: str, status: int = 0) -> str:
        variables = {"PATH": str(self._programs), "ROUNDEL_CACHE_DIR": str(self.folder / "cache")}
        program = self._programs / name
        return run(program, *arguments, status=status, cwd=self.folder, env=os.environ | variables)

    def roundel(self, line: str, status: int = 0) -> str:
        return self.run("roundel", *line.split(), status=status)


def build_wheel(folder: Path) -> Path:
    """Builds the wheel from the source distribution, which checks that both are complete."""
    run("uv", "build", "--out-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    tracked = run("git", "ls-files", "roundel", cwd=ROOT / "src").splitlines()
    with zipfile.ZipFile(wheel) as archive:
        missing = set(tracked) - set(archive.namelist())
    expect(not missing, f"the wheel lacks {sorted(missing)}")
    return wheel


def try_main_job(environment: Environment) -> None:
    report = json.loads(environment.roundel("demo -o demo --json"))
    expect(report["equals_reference"] and report["accuracy"] > 0.97, f"the demo gave {report}")
    installed = Path(report["float_model"]).is_relative_to(environment.folder)
    expect(installed, f"the demo ran {report['float_model']}, not the installed copy")
    environment.roundel("inspect demo/digits.tflite --html digits.html")
    environment.roundel("convert demo/digits.tflite digits.recipe")


def try_missing_extras(environment: Environment) -> None:
    """Checks that each error names its extra, and that one suggested command installs it."""
    (environment.folder / "relu.onnx").write_bytes(ONNX_START)
    (environment.folder / "blank.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    lines = {
        "bench": "bench demo/digits.tflite --against litert",
        "data": "run demo/digits.tflite --data blank.png",
        "llm": "convert owner/model model.circle",
        "verify": "export demo/digits.tflite -o c --verify",
        "onnx": "inspect relu.onnx",
    }
    for extra, line in lines.items():
        message = environment.roundel(line, status=1)
        expect(f"[{extra}]" in message and "pip install" in message, f"`{line}` said: {message}")
    run(*shlex.split(message.partition("add it with: ")[2].replace("\\", "/")))
    environment.run("python", "-c", WRITE_ONNX)
    environment.roundel(line)


def try_extras(environment: Environment) -> None:
    environment.run("python", "-c", "\n".join([WRITE_ONNX, WRITE_IMAGE, IMPORT_EXTRAS]))
    environment.roundel("run relu.onnx --data blank.png --mean 0")
    if environment.version < FEWER_WHEELS_FROM:
        environment.run("python", "-c", "import h5py")
        environment.roundel("bench relu.onnx --against onnxruntime --against litert --seconds 0.01")
    environment.roundel("export demo/digits.tflite -o c --verify")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", help="May be repeated. By default, this one.")
    parser.add_argument("--installer", choices=["uv", "pip"], default="uv")
    arguments = parser.parse_args()
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "VIRTUAL_ENV"):
        os.environ.pop(name, None)
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        sources = {"wheel": build_wheel(scratch).as_uri(), "git": f"git+{ROOT.as_uri()}@{commit}"}
        for python in arguments.python or [sys.executable]:
            for kind, url in sources.items():
                for extras in ("", "[all]"):
                    environment = Environment(scratch / "user", python, arguments.installer)
                    environment.install(f"roundel{extras} @ {url}")
                    try_main_job(environment)
                    (try_extras if extras else try_missing_extras)(environment)
                    version = ".".join(map(str, environment.version))
                    print(f"Python {version}, {kind}{extras}: works", flush=True)
                    shutil.rmtree(environment.folder)


if __name__ == "__main__":
    main()
