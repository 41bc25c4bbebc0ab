"""Implements convolution and matrix multiplication as one GEMM with implicit im2col.

`conv_gemm` has the loop nest, and `microkernels` the innermost float and int8 register tiles.
`conv_gemm_plan` picks a microkernel and packs the weights, with the cost model in `tiling`.
`operands` folds zero points into the bias and picks the requantization. `matmul` is the entry for
matrices, with the special cases `gemv`, `dynamic_int8_matmul` and `hybrid`.

Some large layers get a kernel with less arithmetic, each with a planner that may decline:
`inner_product` and `strassen` in float, and `byte_pairs` in int8 on x86 without VNNI.
"""
