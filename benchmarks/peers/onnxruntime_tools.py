"""Writes a BERT model as onnxruntime's 4-bit quantizer or its transformer optimizer leaves it.

Usage: python benchmarks/peers/onnxruntime_tools.py SOURCE RESULT {4bit,optimized}
           [--accuracy-level N]
"""

import argparse
import logging
import os
from pathlib import Path

import onnx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("result", type=Path)
    parser.add_argument("form", choices=("4bit", "optimized"))
    parser.add_argument("--accuracy-level", type=int, help="4 lets the inputs be rounded to int8")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if arguments.form == "4bit":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(
            onnx.load(arguments.source),
            block_size=32,
            is_symmetric=True,
            accuracy_level=arguments.accuracy_level,
        )
        quantizer.process()
        model = quantizer.model.model
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        optimized = optimize_model(arguments.source, "bert", opt_level=0)
        optimized.topological_sort()
        model = optimized.model
    arguments.result.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
