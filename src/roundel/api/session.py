"""Defines `roundel.Session`, and registers users' custom operators."""

from collections.abc import Callable
from typing import Any

from roundel.api.model import AnyModel, compiled_package, source_of
from roundel.ir.locks import running
from roundel.runtime import session


class Session(session.Session):
    """Runs a model, as machine code or in the reference interpreter, or a compiled package."""

    def __init__(
        self,
        model: AnyModel,
        threads: int = 1,
        *,
        engine: str = "native",
        target: str | None = None,
        float_io: bool = False,
        signature: str | None = None,
        bf16: bool = False,
        fp16: bool = False,
        seed: int = 0,
    ) -> None:
        with running():
            source = compiled_package(model) or source_of(model)
        super().__init__(
            source,
            threads=threads,
            engine=engine,
            target=target,
            float_io=float_io,
            signature=signature,
            bf16=bf16,
            fp16=fp16,
            seed=seed,
        )


def register_operator(code: str, function: Callable[..., Any], *, options: bool = True) -> None:
    """Defines a custom operator for every session in this process.

    The function takes an array for each input, then the custom options as keywords unless
    `options` is false. It returns an array, or a tuple of them.
    """
    from roundel.ops.core import user_defined

    user_defined.register(code, function, options=options)
