"""Trains a model by transforming it into another model that takes one step of gradient descent.

The step is compiled like any model, so there is no second engine. `weights` finds the weights,
`unrolling` flattens control flow and decomposes operators, `vmap` batches the graph, `autodiff`
adds the backward pass, and `step` assembles them with a loss and an optimizer. `fitting` runs the
epochs. Start at `step.py`.
"""
