"""Prints the cosine similarity of all-MiniLM-L6-v2's embeddings to float's, in each format.

Usage: python benchmarks/embeddings.py --text PROSE --calibration OTHER_PROSE [--formats bcq4,...]
language.py leaves two such texts in its folder. Exits with status 1 if a figure misses its goal.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from common.command import finish
from huggingface_hub import hf_hub_download

import roundel
from roundel.ir import Array
from roundel.llm.tokenizer import Tokenizer

HUB_NAME = "Xenova/all-MiniLM-L6-v2"
#: "+data" means calibrated on sample sentences.
FORMATS = ("q8_0", "q4_0", "q4_0+data", "bcq4", "bcq4+data", "bcq3+data", "bcq2+data")
EVALUATION_SENTENCES, CALIBRATION_SENTENCES = 200, 128
MIN_BCQ4_COSINE = 0.97
SENTENCE_END = re.compile(r"(?<=[.?!])\s+")

Inputs = list[Array]


def sentence_inputs(tokenizer: Tokenizer, path: Path, count: int) -> list[Inputs]:
    """Returns the tokens, mask and segment ids of sentences spread evenly over the text."""
    sentences = [s for s in SENTENCE_END.split(path.read_text("utf-8")) if 20 <= len(s) <= 400]
    chosen = sentences[:: max(len(sentences) // count, 1)][:count]
    tokens = (np.array([tokenizer.encode(sentence)], np.int64) for sentence in chosen)
    return [[ids, np.ones_like(ids), np.zeros_like(ids)] for ids in tokens]


def embeddings(model: roundel.Model | Path, sentences: Sequence[Inputs]) -> Array:
    """Returns mean-pooled, L2-normalized embeddings, as sentence-transformers computes them."""
    session = roundel.Session(model)
    means = np.array([session.run(*inputs)[0][0].mean(axis=0) for inputs in sentences])
    return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))


def cosine_table(model: roundel.Model, arguments: argparse.Namespace) -> list[str]:
    """Prints the table, and returns the missed goals."""
    tokenizer = Tokenizer(Path(hf_hub_download(HUB_NAME, "tokenizer.json")).read_text("utf-8"))
    held_out = sentence_inputs(tokenizer, arguments.text, EVALUATION_SENTENCES)
    calibration = sentence_inputs(tokenizer, arguments.calibration, CALIBRATION_SENTENCES)
    exact, missed = embeddings(model, held_out), []
    print(f"| Format | File, MB | Mean cosine of {len(held_out)} | Lowest | Encoding, CPU s |")
    print("|---|--:|--:|--:|--:|")
    for kind in arguments.formats.split(","):
        to, _, calibrated = kind.partition("+")
        began = process_time()
        encoded = roundel.quantize(model, calibration if calibrated else None, to=to)
        seconds = process_time() - began
        with TemporaryDirectory() as folder:
            encoded.save(path := Path(folder, "model.circle"))
            size, cosines = path.stat().st_size, np.vecdot(embeddings(path, held_out), exact)
        figures = f"{size / 1e6:.1f} | {cosines.mean():.4f} | {cosines.min():.4f} | {seconds:.0f}"
        print(f"| {kind} | {figures} |", flush=True)
        if to == "bcq4" and not cosines.mean() >= MIN_BCQ4_COSINE:
            missed.append(f"a mean cosine of {MIN_BCQ4_COSINE} in {kind}")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="English prose to evaluate on")
    parser.add_argument("--calibration", type=Path, required=True, help="other English prose")
    parser.add_argument("--formats", default=",".join(FORMATS))
    arguments = parser.parse_args()
    model = roundel.load(hf_hub_download(HUB_NAME, "onnx/model.onnx"))
    finish(cosine_table(model, arguments))


if __name__ == "__main__":
    main()
