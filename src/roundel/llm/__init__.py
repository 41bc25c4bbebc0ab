"""Converts, runs, scores and quantizes Llama-family language models.

A language model is an ordinary graph whose KV caches are resource variables, so the compiler and
the runtime know nothing of text. Start at `graph.py` for the decoder and its KV cache update, and
at `predictor.py` for prefill and decoding. `generation.py` is the loop that writes a reply.
"""
