"""Training, as a transformation of a model into one that takes a step of gradient descent."""
