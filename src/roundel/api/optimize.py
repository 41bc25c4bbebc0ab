"""Implements `roundel.optimize`, which runs graph passes and can verify their result."""

from collections.abc import Iterable, Sequence

from roundel.api.model import AnyModel, Model, ir_of
from roundel.evaluation import verified_optimization
from roundel.ir import Array
from roundel.passes.pipeline import DEFAULT, NHWC_INTERFACE


def optimize(
    model: AnyModel,
    passes: Iterable[str] | None = None,
    *,
    nhwc: bool = False,
    verify: bool | Iterable[Sequence[Array]] = False,
) -> Model:
    """Returns the model rewritten by the named passes, or by the default pipeline.

    `nhwc` makes NCHW inputs and outputs NHWC. `verify` is true to compare results on random
    inputs, or holds a list of inputs for each run.
    """
    return Model(optimize_with_report(model, passes, nhwc=nhwc, verify=verify).model)


def optimize_with_report(
    model: AnyModel,
    passes: Iterable[str] | None,
    *,
    nhwc: bool,
    verify: bool | Iterable[Sequence[Array]],
    explain: bool = False,
) -> verified_optimization.Optimization:
    if passes is None:
        passes = DEFAULT
    names = [passes] if isinstance(passes, str) else passes
    return verified_optimization.optimize(
        ir_of(model),
        [*names, *(NHWC_INTERFACE if nhwc else ())],
        verify=verify is not False,
        samples=() if isinstance(verify, bool) else verify,
        explain=explain,
    )
