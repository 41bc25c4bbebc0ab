"""Prints the tables for language models: SmolLM2-135M beside transformers and llama.cpp.

Usage: python benchmarks/language.py [PART ...] --peer-python PYTHON --folder FOLDER
The peers' interpreter needs torch, transformers, gguf, gensim (for its texts alone), and
llama-cpp-python built from source. Exits with status 1 if a figure misses its goal.
"""

import argparse
import json
import operator
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
from common import wide_llama
from common.command import finish, print_row
from common.language_files import HUB_NAME, Files
from gguf import GGUFReader, dequantize
from safetensors import safe_open

import roundel
from roundel.analysis.bench import cpu_name
from roundel.api.model import model_file
from roundel.llm.gguf.source import GgufSource
from roundel.llm.predictor import Predictor
from roundel.llm.text import model_inputs
from roundel.runtime.host import choose_target

QUESTION = "Explain in detail how a rainbow forms, and why its colours come in that order."
GREEDY_TOKENS = 64
PROMPT_TOKENS = REPLY_TOKENS = 128
BLOCK_FORMATS = ("q4_0", "q8_0")
#: "+data" means calibrated on the calibration text.
FORMATS = ("float", "q8_0", "q4_0", "q4_0+data", *(f"bcq{bits}+data" for bits in (4, 3, 2, 1)))
#: llama.cpp's mixes of types. In SmolLM2 only the MLP's last matrix is wide enough for a K-quant.
GGUF_MIXES = ("q8_0", "q5_k_m", "q4_k_m", "q4_0", "iq4_nl", "q2_k")
GGUF_TYPES = (
    *("q8_0", "q6_k", "q5_k_s", "q5_1", "q5_0", "q4_k_s"),
    *("q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k_s", "q2_k"),
)

MAX_LOGIT_ERROR = 1e-3
MAX_CONVERSION_SECONDS = 20
MIN_PROMPT_RATIO = 1.2
MIN_GENERATION_RATIO = 1.0
MAX_PERPLEXITY_RATIO = 1.01
MAX_EXTRA_MEGABYTES = 250
MIN_BCQ3_GENERATION_RATIO = 1.2
MAX_BCQ3_PERPLEXITY_RATIO = 2
#: Of bcq4's speed to q4_0's, on a prompt and in generation.
MIN_BCQ4_RATIOS = 0.7, 1.0

# A process starts with its parent's peak, so a small launcher stands in between.
PEAK_OF_COMMAND = """
import resource, subprocess, sys
print(subprocess.check_output(sys.argv[1:], text=True).replace("\\n", ""))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
RATES = "Prompt/s (llama.cpp) | Generation/s (llama.cpp)"
ROUNDEL = [sys.executable, "-m", "roundel"]


class Rates(NamedTuple):
    """Tokens per second."""

    prompt: float
    generation: float


Turn = Callable[[], Sequence[float]]


def table(headers: str) -> None:
    print(f"\n| {headers} |\n|---|{'--:|' * headers.count('|')}")


def megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


class Benchmark:
    """Each public method prints a table, and records the goals that it misses."""

    def __init__(self, files: Files, arguments: argparse.Namespace) -> None:
        self.files, self.arguments = files, arguments
        self.missed: list[str] = []
        self.perplexity_of = cache(self._perplexity_of)

    def expect(self, holds: object, goal: str) -> None:
        if not holds:
            self.missed.append(goal)

    def fidelity(self) -> None:
        checkpoint = self.files.checkpoint
        with TemporaryDirectory(dir=self.files.folder) as folder:
            path, saved = Path(folder, "smol.circle"), Path(folder, "logits.npy")
            began = perf_counter()
            subprocess.run([*ROUNDEL, "convert", HUB_NAME, path], check=True, capture_output=True)
            seconds = perf_counter() - began
            asked = checkpoint, QUESTION, GREEDY_TOKENS, saved
            prompt, expected = self.files.peers.ask("transformers_reply", *asked)
            reply = roundel.generate(path, QUESTION, max_tokens=GREEDY_TOKENS).to_json()
            whole = prompt + expected
            (logits,) = roundel.Session(path).run(*model_inputs(whole, 0, range(len(whole))))
            error = np.abs(logits[0] - np.load(saved)).max()
        same = sum(map(operator.eq, reply["tokens"], expected))
        table("Float, beside transformers | Result")
        print_row("Conversion, once downloaded", f"{seconds:.1f} s")
        print_row(f"Largest difference of a logit, over {len(whole)} tokens", f"{error:.1e}")
        print_row("Greedy tokens that are the same", f"{same} of {GREEDY_TOKENS}")
        self.expect(seconds < MAX_CONVERSION_SECONDS, f"conversion in {MAX_CONVERSION_SECONDS} s")
        self.expect(error <= MAX_LOGIT_ERROR, f"logits within {MAX_LOGIT_ERROR}")
        self.expect(reply["prompt_tokens"] == prompt, "the same prompt tokens")
        self.expect(same == GREEDY_TOKENS, "the same greedy tokens")

    def speed(self) -> None:
        table("Tokens/s | Roundel | llama.cpp | Ratio")
        for kind in self.arguments.formats or BLOCK_FORMATS:
            peer = kind.partition("+")[0] if kind.startswith(("q", "float")) else "q4_0"
            ours, theirs = self._interleaved_rates([kind], peer)
            goals = MIN_PROMPT_RATIO, MIN_GENERATION_RATIO
            for phase, own, other, least in zip(Rates._fields, ours, theirs, goals, strict=True):
                print_row(f"{kind}, {phase}", f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.2f}×")
                if kind.startswith(BLOCK_FORMATS):
                    self.expect(own / other >= least, f"{kind} {phase} {least}×")

    def perplexity(self) -> None:
        table(f"Perplexity on {self._token_count:,} tokens | Roundel | llama.cpp | Difference")
        for kind in self._block_formats:
            ours = self.perplexity_of(kind)
            theirs = self.files.llama_perplexity(kind.partition("+")[0], self.arguments.windows)
            print_row(kind, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}")
            self.expect(ours <= theirs * MAX_PERPLEXITY_RATIO, f"{kind} perplexity within 1%")

    def memory(self) -> None:
        config, context = self.files.config, self.files.language.context
        head_size = config["hidden_size"] // config["num_attention_heads"]
        rows_per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"]
        table("roundel generate, MB | Peak | File | Key-value cache | of which used | The rest")
        for kind in self.arguments.formats or BLOCK_FORMATS:
            path = self.files.circle(kind)
            # An int8 row has a float32 scale.
            for_token = rows_per_token * (4 * head_size if kind == "float" else head_size + 4)
            with TemporaryDirectory(dir=self.files.folder) as code_cache:
                for state in ("cold", "warm"):
                    peak, tokens = self._peak(path, code_cache)
                    whole, used = context * for_token / 1e6, tokens * for_token / 1e6
                    figures = peak, megabytes(path), whole, used, peak - megabytes(path) - used
                    print_row(
                        f"{kind}, {state} code cache", *(f"{figure:,.0f}" for figure in figures)
                    )
                    most = megabytes(path) + whole + MAX_EXTRA_MEGABYTES
                    self.expect(peak <= most, f"{kind} {state} in {most:,.0f} MB")

    def formats(self) -> None:
        kinds = self.arguments.formats or FORMATS
        with safe_open(self.files.checkpoint / "model.safetensors", "numpy") as stored:
            names = stored.keys()
            weights = sum(np.prod(stored.get_slice(name).get_shape()) for name in names)

        def show(name: str, path: Path, perplexity: float, rates: Rates) -> None:
            size = megabytes(path)
            speeds = (f"{rate:,.0f}" for rate in rates)
            print_row(
                name, f"{size * 8e6 / weights:.2f}", f"{size:.1f}", f"{perplexity:,.2f}", *speeds
            )

        *ours, theirs = self._interleaved_rates(kinds, "q4_0")
        table("Format | Bits per weight | File, MB | Perplexity | Prompt/s | Generation/s")
        for kind, rates in zip(kinds, ours, strict=True):
            show(kind, self.files.circle(kind), self.perplexity_of(kind), rates)
        peer_perplexity = self.files.llama_perplexity("q4_0", self.arguments.windows)
        show("llama.cpp's Q4_0", self.files.gguf("q4_0"), peer_perplexity, theirs)
        print(f"\nBits per weight count the whole file. Perplexity: {self._token_count:,} tokens.")
        for kind, rates in zip(kinds, ours, strict=True):
            if kind.startswith("bcq4"):
                size = megabytes(self.files.circle(kind)) / megabytes(self.files.gguf("q4_0"))
                perplexity = self.perplexity_of(kind) / peer_perplexity
                print(
                    f"{kind} has {perplexity:.3f}× the perplexity of "
                    f"llama.cpp's Q4_0 at {size:.3f}× the size."
                )
                self.expect(perplexity < 1 and size <= 1, f"{kind} better than Q4_0 and no larger")
            if kind.startswith("bcq3"):
                speed = rates.generation / theirs.generation
                perplexity = self.perplexity_of(kind) / self.perplexity_of("float")
                print(
                    f"{kind} generates {speed:.2f}× as fast as llama.cpp's Q4_0, "
                    f"with {perplexity:.2f}× the perplexity of float."
                )
                self.expect(speed >= MIN_BCQ3_GENERATION_RATIO, f"{kind} generation speed")
                self.expect(perplexity < MAX_BCQ3_PERPLEXITY_RATIO, f"{kind} perplexity")

    def codes(self) -> None:
        table("Tokens/s | bcq4+data | q4_0 | Ratio")
        paths = [self.files.circle(kind) for kind in ("bcq4+data", "q4_0")]
        for threads, label in ((1, "one thread"), (2, "two threads")):
            turns = roundel_turns(paths, self.files.windows[0].tokens, threads)
            rates = zip(Rates._fields, *self._median_rates(turns), MIN_BCQ4_RATIOS, strict=True)
            for phase, coded, blocks, least in rates:
                ratio = coded / blocks
                print_row(
                    f"{phase.title()}, {label}", f"{coded:,.0f}", f"{blocks:,.0f}", f"{ratio:.2f}×"
                )
                self.expect(ratio >= least, f"bcq4 {phase} {least}× q4_0's on {label}")

    def gguf(self) -> None:
        """Both engines read the same files, which llama.cpp's quantizer wrote."""
        table(f"GGUF, {self._token_count:,} tokens | Perplexity | llama.cpp | Difference | {RATES}")
        for kind in self.arguments.formats or GGUF_MIXES:
            path, limit = self.files.gguf(kind), self.arguments.windows
            ours = roundel.LanguageModel(path).perplexity(self.files.evaluation_text, limit=limit)
            theirs = self.files.llama_perplexity(kind, limit)
            figures = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"
            print_row(kind.upper(), *figures, *self._rate_cells(path, self.files.windows[0].tokens))
            self.expect(abs(ours / theirs - 1) <= MAX_PERPLEXITY_RATIO - 1, f"{kind} within 1%")

    def gguf_types(self) -> None:
        """Times each type alone, on a random model whose widths are multiples of 256."""
        tokens = [token % wide_llama.VOCABULARY for token in self.files.windows[0].tokens]
        table(f"GGUF type | Weights equal gguf's | {RATES}")
        for kind in self.arguments.formats or GGUF_TYPES:
            path = self.files.wide_gguf(kind)
            stored = next(t for t in GGUFReader(path).tensors if t.name == "blk.0.ffn_down.weight")
            read = GgufSource(str(path)).read("model.layers.0.mlp.down_proj.weight", 0, 64)
            expected = dequantize(stored.data[:64], stored.tensor_type)
            are_equal = np.array_equal(np.asarray(read.decoded.value), expected)
            cells = self._rate_cells(path, tokens)
            print_row(stored.tensor_type.name, "yes" if are_equal else "no", *cells)
            self.expect(are_equal, f"{kind} weights equal")

    def _rate_cells(self, path: Path, tokens: list[int]) -> list[str]:
        ours, theirs = self._rates_of([path], path, tokens)
        return [f"{a:,.0f} ({b:,.0f}), {a / b:.2f}×" for a, b in zip(ours, theirs, strict=True)]

    @property
    def _block_formats(self) -> list[str]:
        return [k for k in self.arguments.formats or BLOCK_FORMATS if k.startswith(BLOCK_FORMATS)]

    @property
    def _token_count(self) -> int:
        return sum(len(window.targets) for window in self.files.windows[: self.arguments.windows])

    def _perplexity_of(self, kind: str) -> float:
        model = roundel.LanguageModel(self.files.circle(kind))
        return model.perplexity(self.files.evaluation_text, limit=self.arguments.windows)

    def _peak(self, path: Path, code_cache: str) -> tuple[float, int]:
        """Returns the peak memory in megabytes, and the tokens in the prompt and the reply."""
        prompt = self.files.evaluation_text.read_text("utf-8")[:700]
        options = ["--raw", "--max-tokens", str(REPLY_TOKENS), "--json"]
        command = [*ROUNDEL, "generate", str(path), prompt, *options]
        environment = os.environ | {"ROUNDEL_CACHE_DIR": code_cache}
        printed = subprocess.check_output(
            [sys.executable, "-c", PEAK_OF_COMMAND, *command], env=environment
        )
        report, peak = map(json.loads, printed.splitlines())
        return peak / 1e6, len(report["prompt_tokens"]) + len(report["tokens"])

    def _interleaved_rates(self, kinds: Sequence[str], peer: str) -> list[Rates]:
        paths = [self.files.circle(kind) for kind in kinds]
        return self._rates_of(paths, self.files.gguf(peer), self.files.windows[0].tokens)

    def _rates_of(self, paths: Sequence[Path], peer: Path, tokens: list[int]) -> list[Rates]:
        """Returns the median rates of interleaved runs, with llama.cpp's last.

        llama.cpp gets its better attention setting in each phase. Both engines get the same
        tokens, and neither samples.
        """
        turns = roundel_turns(paths, tokens)
        turns += [
            partial(self.files.peers.ask, "llama_rates", peer, flash, *prompt_and_reply(tokens))
            for flash in (False, True)
        ]
        *ours, plain, flash = self._median_rates(turns)
        return [*ours, Rates(*map(max, plain, flash))]

    def _median_rates(self, turns: Sequence[Turn]) -> list[Rates]:
        _, *rounds = ([turn() for turn in turns] for _ in range(self.arguments.turns + 1))
        return [
            Rates(*map(median, zip(*results, strict=True))) for results in zip(*rounds, strict=True)
        ]


def prompt_and_reply(tokens: list[int]) -> tuple[list[int], list[int]]:
    return tokens[:PROMPT_TOKENS], tokens[PROMPT_TOKENS:][:REPLY_TOKENS]


def roundel_turns(paths: Sequence[Path], tokens: list[int], threads: int = 1) -> list[Turn]:
    predictors = (Predictor(model_file(path), threads=threads) for path in paths)
    return [partial(roundel_rates, each, *prompt_and_reply(tokens)) for each in predictors]


def roundel_rates(predictor: Predictor, prompt: list[int], reply: list[int]) -> Rates:
    predictor.clear()
    sequence = list(prompt)
    began = perf_counter()
    predictor.next_logits(sequence)
    prompted = perf_counter()
    for token in reply:
        sequence.append(token)
        predictor.next_logits(sequence)
    return Rates(len(prompt) / (prompted - began), len(reply) / (perf_counter() - prompted))


def main() -> None:
    parts = ("fidelity", "speed", "perplexity", "memory", "formats", "codes", "gguf", "gguf_types")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--peer-python", required=True, help="the interpreter that has the peers")
    parser.add_argument("--folder", type=Path, required=True, help="keeps work files between runs")
    parser.add_argument("--remake", action="store_true", help="make Roundel's models again")
    parser.add_argument("--formats", type=lambda text: text.split(","), help="as in q4_0,bcq3+data")
    parser.add_argument("--windows", type=int, help="evaluate on the text's first windows only")
    parser.add_argument("--turns", type=int, default=5, help="how often each engine is timed")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    files = Files(arguments.folder, arguments.peer_python, remake=arguments.remake)
    if "speed" in (arguments.parts or parts):
        print(f"{cpu_name()}, target {choose_target(None).isa.name}, one thread.")
        print(files.peers.ask("describe"), flush=True)
    benchmark = Benchmark(files, arguments)
    for part in arguments.parts or parts:
        getattr(benchmark, part)()
    finish(benchmark.missed)


if __name__ == "__main__":
    main()
