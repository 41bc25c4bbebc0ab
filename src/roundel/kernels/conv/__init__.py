"""Holds the convolutions that are not a plain GEMM: depthwise, Winograd, sparse and gradients."""
