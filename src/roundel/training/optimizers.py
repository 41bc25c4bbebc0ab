"""The rules by which a gradient changes a weight, recorded as nodes."""

from collections.abc import Callable

from roundel.ops.core.builder import Value
from roundel.training.settings import Settings
from roundel.training.variables import Key, Variables

#: Gives what to subtract from the weights of some name, for their gradient.
Descent = Callable[[str, Value], Value]

#: Added to each running average. That of a gradient that stays zero would otherwise sink into the
#: subnormal numbers, which some CPUs take a hundred times as long over.
_FLOOR = 1e-25


def descent(settings: Settings, rate: Value, variables: Variables) -> Descent:
    """Each update is one chain of operators, since only a chain fuses into one pass."""

    def remembered(key: Key, like: Value, change: Callable[[Value], Value]) -> Value:
        new = change(variables.read(key, like.static_shape)) + _FLOOR
        variables.assign(key, new)
        return new

    def with_momentum(name: str, g: Value) -> Value:
        return remembered(("velocity", name), g, lambda old: old * settings.momentum + g) * rate

    if settings.optimizer == "sgd":
        return with_momentum if settings.momentum else lambda _, g: g * rate

    def averaged(key: Key, new: Value, kept: float) -> Value:
        return remembered(key, new, lambda old: (new - old) * (1 - kept) + old)

    # The averages of 1 show how far the others, which also start at 0, still fall short.
    one, beta1, beta2 = rate.builder.value(1.0), settings.beta1, settings.beta2
    first, second = averaged(("bias", "mean"), one, beta1), averaged(("bias", "square"), one, beta2)
    corrected = rate * second.apply("SQRT") / first

    def adam(name: str, g: Value) -> Value:
        mean, square = averaged(("mean", name), g, beta1), averaged(("square", name), g * g, beta2)
        return mean / (square.apply("SQRT") + settings.epsilon) * corrected

    return adam
