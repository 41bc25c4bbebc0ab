"""Mirrors `onert.experimental.train.optimizer`. Unlike in onert, no argument is ignored."""

from typing import ClassVar

from roundel.compat.onert.native.libnnfw_api_pybind import optimizer, trainable_ops

__all__ = ["SGD", "Adam", "Optimizer", "trainable_ops"]


class Optimizer:
    kind: ClassVar[optimizer] = optimizer.UNDEFINED
    #: The attributes that are settings of `roundel.train` too.
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, learning_rate: float = 0.001, nums_trainable_ops: int = trainable_ops.ALL
    ) -> None:
        self.learning_rate, self.nums_trainable_ops = learning_rate, nums_trainable_ops


class SGD(Optimizer):
    kind, settings = optimizer.SGD, ("momentum",)

    def __init__(self, learning_rate: float = 0.001, momentum: float = 0.0) -> None:
        super().__init__(learning_rate)
        self.momentum = momentum


class Adam(Optimizer):
    kind, settings = optimizer.ADAM, ("beta1", "beta2", "epsilon")

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(learning_rate)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
