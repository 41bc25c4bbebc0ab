"""Creates and caches the work files of language.py, and talks to the peers' process."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from blake3 import blake3
from huggingface_hub import snapshot_download

import roundel
from common.language_texts import news, wikipedia
from common.wide_llama import write_wide_checkpoint
from roundel.formats.source import ModelFile
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.text import WINDOW, TextWindow, text_windows
from roundel.llm.tokenizer import Tokenizer

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Their files go into a subfolder each.
LARGER_MODELS = {"360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}


class Peers:
    def __init__(self, python: str, log: Path) -> None:
        self._log = log
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [python, Path(__file__).parents[1] / "peers" / "language_peers.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=environment,
            )

    def ask(self, function: str, *arguments: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        return json.loads(answer) if answer else sys.exit(f"The peers failed: see {self._log}")


class Files:
    def __init__(
        self, folder: Path, peer_python: str, *, remake: bool = False, size: str | None = None
    ) -> None:
        self._hub_name = LARGER_MODELS[size] if size else HUB_NAME
        folder = folder / size if size else folder
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.peers = Peers(peer_python, folder / "language-peers.log")
        self._remake = remake
        self._written: set[Path] = set()

    def _cached_file(
        self, name: str, write: Callable[[Path], object], *, ours: bool = False
    ) -> Path:
        path = self.folder / f"language-{name}"
        if not path.exists() or (ours and self._remake and path not in self._written):
            print(f"Making {path}", file=sys.stderr, flush=True)
            unfinished = path.with_stem(f"{path.stem}-{os.getpid()}")
            write(unfinished)
            self._written.add(unfinished.replace(path))
        return path

    @cached_property
    def checkpoint(self) -> Path:
        return Path(
            snapshot_download(self._hub_name, allow_patterns=["*.json", "model.safetensors"])
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.checkpoint / "config.json").read_bytes()))

    def _text(self, name: str, extract: Callable[[Path], str]) -> Path:
        def write(path: Path) -> None:
            path.write_text(extract(Path(self.peers.ask("gensim_data"))), "utf-8")

        return self._cached_file(name, write)

    @property
    def evaluation_text(self) -> Path:
        return self._text("evaluation.txt", news)

    @property
    def calibration_text(self) -> Path:
        return self._text("calibration.txt", wikipedia)

    def circle(self, kind: str, kv_cache: str | None = None) -> Path:
        """Returns a model file. `kind` is "float" or a format, with "+data" if it is calibrated."""

        def write(path: Path) -> None:
            if kind == "float":
                roundel.convert(self.checkpoint, path)
                return
            to, _, calibrated = kind.partition("+")
            data = self.calibration_text if calibrated else None
            roundel.quantize(self.circle("float"), data, to=to, kv_cache=kv_cache).save(path)

        name = f"{kind}-{kv_cache}-cache" if kv_cache else kind
        return self._cached_file(f"{name}.circle", write, ours=True)

    def gguf(self, kind: str) -> Path:
        def write(path: Path) -> None:
            if kind == "float":
                self.peers.ask("write_gguf", self.checkpoint, path)
            else:
                self.peers.ask("quantize_gguf", self.gguf("float"), path, kind)

        return self._cached_file(f"{kind}.gguf", write)

    def wide_gguf(self, kind: str) -> Path:
        """Returns a random model with all its matrices in one type. Its widths suit K-quants."""

        def write(path: Path) -> None:
            if kind != "float":
                self.peers.ask("quantize_gguf", self.wide_gguf("float"), path, kind, True)
                return
            with TemporaryDirectory(dir=self.folder) as folder:
                write_wide_checkpoint(Path(folder), self.checkpoint)
                self.peers.ask("write_gguf", folder, path)

        return self._cached_file(f"wide-{kind}.gguf", write)

    @cached_property
    def language(self) -> LanguageMetadata:
        return LanguageMetadata.read(ModelFile(self.circle("float")).metadata)

    @cached_property
    def windows(self) -> list[TextWindow]:
        return text_windows(Tokenizer(self.language.tokenizer_json()), self.evaluation_text, WINDOW)

    def llama_perplexity(self, kind: str, limit: int | None) -> float:
        windows = self.windows[:limit]

        def write(path: Path) -> None:
            path.write_text(str(self.peers.ask("llama_perplexity", self.gguf(kind), windows)))

        digest = blake3(json.dumps(windows).encode()).hexdigest(4)
        return float(self._cached_file(f"{kind}-{digest}.perplexity", write).read_text())
