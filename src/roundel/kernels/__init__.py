"""Generates the code of each kernel, by tracing Python functions in the kernel language.

Start with `kernel` (what a kernel is), `view` (strided memory), and `expression` and `epilogue`
(the elementwise work fused after a kernel). `map` and `copy` are the two most general kernels.

gemm/             convolution and matmul; the float and int8 microkernels are in gemm/microkernels/
conv/             depthwise, Winograd and sparse convolution
attention/        flash attention, which reads a language model's KV cache in place
low_bit/          matmul with GGML and binary-coded (BCQ) weights
cortex_m/         int8 convolution in SMLAD and Helium assembly
microcontroller/  convolution for small cores, in the kernel language
images/           sliding windows, pooling and resizing
reductions/       reduce, scan, argmax and softmax
indexing/         gather, scatter, search, top-k and NMS
rowwise/          the normalization, rotation and quantization of a hybrid layer's input
recurrent/        the steps of RNN, GRU, LSTM and SVDF
signal/           Fourier transforms, audio front ends and random numbers
arithmetic/       the formulas of epilogues, including requantization
lowering/         the choice of kernels for each operator

A composite operator, such as an LSTM or an FFT, is a list of these kernels over scratch views.
"""
