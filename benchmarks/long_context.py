"""Prints how SmolLM2 in q4_0 slows as its context grows, beside llama.cpp.

Usage: python benchmarks/long_context.py --peer-python PYTHON --folder FOLDER
The peers and the folder are those of language.py. Exits with status 1 if a figure misses its goal.
"""

import argparse
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from pathlib import Path
from time import perf_counter

import numpy as np
from common.command import finish
from common.language_files import LARGER_MODELS, Files

import roundel
from roundel.formats.source import ModelFile
from roundel.llm.predictor import Predictor

#: So many tokens are generated to reach each length, and those before them are a prompt.
REPLY_TOKENS = 32
GOAL_LENGTH = 2048
#: For prompts and for generation: the least rate at `GOAL_LENGTH`, over that at the first length.
MIN_KEPT = 0.65, 0.6
MIN_RATIO = 2
MAX_PERPLEXITY_COST = 0.005


def roundel_seconds(predictor: Predictor, runs: Sequence[list[int]]) -> list[float]:
    predictor.clear()
    sequence, seconds = [], []
    for run in runs:
        sequence += run
        began = perf_counter()
        predictor.next_logits(sequence)
        seconds.append(perf_counter() - began)
    return seconds


def rates(runs: Sequence[list[int]], turns: Sequence[Sequence[float]]) -> np.ndarray:
    """Returns [length, prompt or generation] in tokens per second, from the best of the turns."""
    tokens = np.reshape([len(run) for run in runs], (-1, 1 + REPLY_TOKENS))
    seconds = np.reshape(turns, (len(turns), *tokens.shape))
    prompt = tokens[:, 0].cumsum() / seconds[..., 0].min(axis=0).cumsum()
    return np.stack([prompt, REPLY_TOKENS / seconds[..., 1:].sum(axis=-1).min(axis=0)], axis=-1)


def speed(files: Files, threads: int, arguments: argparse.Namespace) -> list[str]:
    lengths, turns = arguments.lengths, arguments.turns
    text = np.random.default_rng(0).integers(100, 40_000, lengths[-1]).tolist()
    runs: list[list[int]] = []
    for start, end in pairwise([0, *lengths]):
        runs += [text[start : end - REPLY_TOKENS], *([t] for t in text[end - REPLY_TOKENS : end])]
    predictor = Predictor(ModelFile(files.circle("q4_0")), threads=threads)
    roundel_seconds(predictor, runs[:2])
    ours = rates(runs, [roundel_seconds(predictor, runs) for _ in range(turns)])
    peer = "llama_seconds", files.gguf("q4_0")
    runs = runs[: sum(n <= arguments.peer_tokens for n in lengths) * (1 + REPLY_TOKENS)]
    theirs = rates(runs, [files.peers.ask(*peer, flash, threads, runs) for flash in (False, True)])
    missed = []
    for length, own, other in zip_longest(lengths, ours, theirs):
        if other is None:
            print(f"| {threads} | {length:,} | {own[0]:,.0f} | | | {own[1]:,.0f} | | |", flush=True)
            continue
        cells = (f"{a:,.0f} | {b:,.0f} | {a / b:.2f}×" for a, b in zip(own, other, strict=True))
        print(f"| {threads} | {length:,} | {' | '.join(cells)} |", flush=True)
        for n, phase in enumerate(("prompt", "generation") if length == GOAL_LENGTH else ()):
            if own[n] < MIN_KEPT[n] * ours[0, n]:
                missed.append(f"{phase} on {threads} threads keeps {MIN_KEPT[n]} of its speed")
            if own[n] < MIN_RATIO * other[n]:
                missed.append(f"{phase} on {threads} threads {MIN_RATIO}×")
    return missed


def perplexity(files: Files, windows: int) -> list[str]:
    models = files.circle("q4_0", kv_cache="float32"), files.circle("q4_0")
    text = roundel.diff_text(*models, files.evaluation_text, window=GOAL_LENGTH, limit=windows)
    before, after = text.perplexity
    print(
        f"\nPerplexity on {text.tokens:,} tokens in windows of {GOAL_LENGTH:,}: {before:.3f} with "
        f"a float32 cache, and {after:.3f} with an int8 one ({after / before - 1:+.2%})."
    )
    return [] if after / before - 1 < MAX_PERPLEXITY_COST else ["the cache's cost in perplexity"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the interpreter that has the peers")
    parser.add_argument("--folder", type=Path, required=True, help="keeps work files between runs")
    parser.add_argument("--remake", action="store_true", help="make Roundel's models again")
    parser.add_argument("--size", choices=LARGER_MODELS, help="another SmolLM2 than 135M")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--lengths", type=int, nargs="+", default=[160, 1024, 2048, 4096, 8192])
    parser.add_argument("--peer-tokens", type=int, default=2048, help="where llama.cpp stops")
    parser.add_argument("--turns", type=int, default=2, help="how often Roundel is timed")
    parser.add_argument("--windows", type=int, default=4, help="for perplexity, or 0 for none")
    arguments = parser.parse_args()
    files = Files(
        arguments.folder, arguments.peer_python, remake=arguments.remake, size=arguments.size
    )
    print("| Threads | Tokens | Prompt/s | llama.cpp | Ratio | Generation/s | llama.cpp | Ratio |")
    print("|--:" * 8 + "|")
    missed = []
    for threads in arguments.threads:
        missed += speed(files, threads, arguments)
    finish(missed + (perplexity(files, arguments.windows) if arguments.windows else []))


if __name__ == "__main__":
    main()
