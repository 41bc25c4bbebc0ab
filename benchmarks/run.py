"""Runs the benchmarks one after another, and writes what each prints into docs/performance.md.

Usage: python benchmarks/run.py CORPUS [--only NAME ...] [--peer-python PYTHON]
Each script holds its own goals. A missed goal is shown on the terminal, never on the page; the
remaining scripts still run, and the exit status is 1.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from common.command import MISSED, add_folder_option, corpus_parser, finish, models_in

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
#: These sections call NNCF and Roundel in one process, so that interpreter needs both.
IN_PEER_PYTHON = "quantized-networks", "zoo", "zoo-avx2", "threads-zoo", "threads-simulated"


def commands(corpus: Path, peer_python: str | None, folder: Path) -> dict[str, list[object]]:
    """Returns the script and its arguments for each section of the page."""
    sections: dict[str, list[object]] = {
        "latency": ["latency.py", corpus, "--chart", PAGE.with_name("speed.svg")],
        "large-models": ["large_models.py"],
        "recurrent": ["recurrent.py"],
        "quantized-recurrent": ["quantized_recurrent.py"],
        "threads": ["threads/gain.py", corpus],
        "targets": ["targets.py", corpus],
        "arm": ["arm/instructions.py", corpus],
        "arm-int8": ["arm/against_xnnpack.py", corpus, "int8", "--folder", folder],
        "arm-float": ["arm/against_xnnpack.py", corpus, "float", "--folder", folder],
        "arm-float16": ["arm/float16.py", corpus, "--folder", folder],
        "arm-cycles": ["arm/cycles.py"],
        "microcontrollers": ["microcontrollers.py", corpus],
        "microcontroller-kinds": ["firmware/by_compiler.py", corpus, "kinds"],
        "images": ["firmware/images.py", corpus],
        "small-cores": ["firmware/by_compiler.py", corpus, "small-cores"],
        "web": ["web.py", corpus, "--folder", folder],
        "quantization": ["quantization.py", corpus],
        "transformers": ["transformers_speed.py"],
        "operators": ["operator_sweep.py"],
        "c-api": ["c_api.py", corpus],
        "startup": ["startup.py", corpus],
        "conversations": ["conversations.py", "--folder", folder],
        "optimizer": ["optimizer.py"],
        "memory": ["memory.py", corpus],
    }
    if peer_python:
        peer = ["--peer-python", peer_python]
        evaluation, calibration = (
            folder / f"language-{use}.txt" for use in ("evaluation", "calibration")
        )
        for part in ("speed", "start", "sharing", "growth"):
            options = ["--parts", part, "--folder", folder, *peer]
            sections[f"shapes-{part}"] = ["dynamic_shapes.py", *options]
        sections["detectors"] = ["detectors.py", "--folder", folder, *peer]
        imported = ["imported_models.py", "--folder", folder, *peer]
        speech = "piper", "kokoro", "kokoro_quantized"
        sections["speech"] = [*imported, "--models", *speech[:2]]
        sections["quantized-speech"] = [*imported, "--models", *speech[2:]]
        sections["imported"] = [*imported, "--without", *speech]
        sections["quantizing-time"] = ["quantizing_time.py", "--folder", folder, *peer]
        sections["quantized-networks"] = ["quantized_networks.py", corpus, "--folder", folder]
        sections["zoo"] = ["zoo", corpus, "--folder", folder]
        sections["zoo-avx2"] = [*sections["zoo"], "--avx2"]
        sections["threads-zoo"] = ["threads/gain.py", corpus, "--zoo", folder]
        sections["threads-simulated"] = ["threads/simulation.py", corpus, "--zoo", folder]
        sections["training"] = ["training.py", corpus, *peer]
        language = ["language.py", *peer, "--folder", folder]
        sections["language"] = [*language, "fidelity", "speed", "perplexity", "memory"]
        sections["language-formats"] = [*language, "formats"]
        sections["language-codes"] = [*language, "codes"]
        sections["gguf"] = [*language, "gguf", "--windows", 6, "--turns", 2]
        sections["long-context"] = ["long_context.py", *peer, "--folder", folder]
        larger = ["--size", "360M", "--lengths", 160, 2048, 8192, "--turns", 1, "--windows", 2]
        sections["long-context-360M"] = [*sections["long-context"], *larger]
        sections["embeddings"] = [
            "embeddings.py",
            "--text",
            evaluation,
            "--calibration",
            calibration,
        ]
    return sections


def run_script(python: str, script: object, *arguments: object) -> str | None:
    """Echoes and returns a script's output, or returns None if it failed before finishing."""
    command = [python, "-u", str(HERE / str(script)), *map(str, arguments)]
    # Some build their models with the tests' helpers.
    paths = filter(None, [str(HERE.parent), str(HERE), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"}
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, encoding="utf-8", env=environment
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    text = "".join(lines).strip()
    return text if process.returncode == 0 or MISSED in text else None


def write_section(name: str, text: str) -> None:
    section = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.S)
    PAGE.write_text(section.sub(lambda _: f"{text}\n", PAGE.read_text("utf-8")), "utf-8")


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="sections of the page")
    parser.add_argument("--peer-python", help="an interpreter that has PyTorch and other peers")
    add_folder_option(parser)
    arguments = parser.parse_args()
    models_in(arguments.corpus)
    known = commands(arguments.corpus, arguments.peer_python, arguments.folder)
    if unknown := set(arguments.only or ()) - set(known):
        parser.error(f"{unknown.pop()} is not one of {', '.join(known)}, or needs --peer-python")
    missed = []
    for name in arguments.only or known:
        print(f"\n## {name}\n", flush=True)
        python = arguments.peer_python if name in IN_PEER_PYTHON else sys.executable
        if (text := run_script(python, *known[name])) is not None:
            write_section(name, text.partition(MISSED)[0].strip())
        if text is None or MISSED in text:
            missed.append(name)
    finish(missed)


if __name__ == "__main__":
    main()
