"""Converts, runs, scores and quantizes language models.

A language model is an ordinary graph whose KV caches are resource variables, so the compiler and
the runtime know nothing of text. Start at `models/table.py` for the families, at `graph.py` for
the decoder and its KV cache update, and at `predictor.py` for prefill and decoding.
`generation.py` is the loop that writes a reply.
"""
