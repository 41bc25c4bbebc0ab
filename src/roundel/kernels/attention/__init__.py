"""Flash attention, in float32 and in int8, for encoders and for decoders with a KV cache.

`plan` chooses the kernels. `flash` walks over blocks of queries and keys, and for each pair calls
on `products` for the two matrix products and on `online_softmax` for what lies between them.
`visibility` tells which keys a query sees, and `int8_rows` quantizes and lays out keys and values.
"""
