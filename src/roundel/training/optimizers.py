"""Builds the updates of SGD, SGD with momentum and Adam as graph nodes."""

from collections.abc import Callable

from roundel.ops.core.value import Value
from roundel.training.settings import Settings
from roundel.training.variables import VariableKey, Variables

#: Maps a parameter's name and gradient to the amount to subtract from it.
UpdateRule = Callable[[str, Value], Value]

#: Added to each running average. That of a gradient that stays zero would otherwise sink into the
#: subnormal numbers, which some CPUs take a hundred times as long over.
_FLOOR = 1e-25


def update_rule(settings: Settings, rate: Value, variables: Variables) -> UpdateRule:
    """Returns the update rule. Each update is one chain of operators, so that it fuses."""

    def update_state(key: VariableKey, like: Value, change: Callable[[Value], Value]) -> Value:
        new = change(variables.read(key, like.static_shape)) + _FLOOR
        variables.assign(key, new)
        return new

    def with_momentum(name: str, g: Value) -> Value:
        return update_state(("velocity", name), g, lambda old: old * settings.momentum + g) * rate

    if settings.optimizer == "sgd":
        return with_momentum if settings.momentum else lambda _, g: g * rate

    def moving_average(key: VariableKey, new: Value, decay: float) -> Value:
        return update_state(key, new, lambda old: (new - old) * (1 - decay) + old)

    # Adam's bias correction: a moving average of 1 equals 1 - beta ** step.
    one, beta1, beta2 = rate.builder.value(1.0), settings.beta1, settings.beta2
    first = moving_average(("bias", "mean"), one, beta1)
    second = moving_average(("bias", "square"), one, beta2)
    corrected = rate * second.apply("SQRT") / first

    def adam(name: str, g: Value) -> Value:
        mean = moving_average(("mean", name), g, beta1)
        square = moving_average(("square", name), g * g, beta2)
        return mean / (square.apply("SQRT") + settings.epsilon) * corrected

    return adam
