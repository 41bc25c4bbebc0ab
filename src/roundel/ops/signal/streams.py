"""Declares the streaming operators, which keep a history of samples between runs."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import size_hint
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import expect, expect_rank, expect_within
from roundel.ops.core.declaration import InferredShape, Operator, TypeSignature, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.traits import Support
from roundel.ops.numerics.fixed_point import INT32_MAX

#: Counts of frames are kept among the int16 samples.
_MAX_FRAMES = 2**15 - 2


class Streaming(Operator):
    """The base of streaming operators. The leading axes of x index independent streams."""

    x: Tensor
    #: The history of each stream, and then a counter for them all.
    memory: Tensor | None

    signatures: ClassVar[Sequence[TypeSignature]] = ((DType.INT16,),)
    state_inputs = ("memory",)
    #: How many axes of x belong to one stream.
    stream_rank: ClassVar[int] = 1

    @property
    def history(self) -> int:
        """The number of samples that are kept for each stream."""
        raise NotImplementedError

    @property
    def streams(self) -> int:
        return prod(map(size_hint, self.x.shape[: -self.stream_rank]))

    def check_options(self) -> None:
        raise NotImplementedError

    def hidden_state(self) -> Tensor:
        expect_rank(self.x, self.stream_rank, MAX_RANK)
        self.check_options()
        memory = Tensor("history", self.x.dtype, (self.streams * self.history + 1,))
        memory.check_limits()
        return memory

    def check(self) -> None:
        require_static(self.x.size)
        wanted = self.hidden_state().shape
        expect(
            self.memory and self.memory.shape == wanted,
            f"it keeps a history for the shape that the file gives its one input, not for {self.x}",
        )

    def kept(self, memory: Array) -> Array:
        return memory[:-1].reshape(self.streams, self.history)

    def continued(self, x: Array, memory: Array) -> Array:
        """Returns each stream's history followed by x, and keeps its end as the new history."""
        whole = np.hstack([self.kept(memory), x.reshape(self.streams, x.shape[-1])])
        self.kept(memory)[:] = whole[:, x.shape[-1] :]
        return whole


@custom_operator("SignalDelay")
class Delay(Streaming):
    """The stream along the last axis, `delay_length` samples late."""

    delay_length: int = 0

    tflite_micro = Support()

    @property
    def history(self) -> int:
        return self.delay_length

    def check_options(self) -> None:
        expect_within(0, INT32_MAX, delay_length=self.delay_length)

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array, memory: Array) -> Array:
        return self.continued(x, memory)[:, : x.shape[-1]].reshape(x.shape)


class Framing(Streaming):
    signatures = ((DType.INT16, DType.INT16, DType.INT16, DType.BOOL),)
    output_count = 2


@custom_operator("SignalFramer")
class Framer(Framing):
    """A frame for each `frame_step` samples, and whether the stream has filled them all."""

    frame_size: int = 1
    frame_step: int = 1
    prefill: bool = False

    tflite_micro = Support()

    @property
    def unfilled(self) -> int:
        """How many frames come before the first that counts as filled."""
        return 0 if self.prefill else (self.frame_size - 1) // self.frame_step

    @property
    def history(self) -> int:
        return (
            self.frame_size - self.frame_step if self.prefill else self.unfilled * self.frame_step
        )

    @property
    def frames(self) -> int:
        return require_static(self.x.shape[-1]) // self.frame_step

    def check_options(self) -> None:
        expect_within(1, INT32_MAX, frame_step=self.frame_step)
        expect_within(self.frame_step, self.frame_step * _MAX_FRAMES, frame_size=self.frame_size)

    def check(self) -> None:
        super().check()
        expect(
            self.frames and self.frames * self.frame_step == self.x.shape[-1],
            f"the rows of tensor {self.x} are not one or more steps of {self.frame_step}",
        )

    def infer_all(self) -> list[InferredShape]:
        return [[*self.x.shape[:-1], self.frames, self.frame_size], ()]

    def evaluate(self, x: Array, memory: Array) -> list[Array]:
        windows = sliding_window_view(self.continued(x, memory), self.frame_size, axis=1)
        frames = windows[:, :: self.frame_step].reshape(*x.shape[:-1], self.frames, self.frame_size)
        seen = int(memory[-1])
        memory[-1] = min(seen + self.frames, self.unfilled)
        return [frames.copy(), np.array(seen >= self.unfilled)]


@custom_operator("SignalStacker")
class Stacker(Framing):
    """The last few inputs end to end, and whether they are due. The first pads its left context."""

    num_channels: int = 1
    stacker_left_context: int = 0
    stacker_right_context: int = 0
    stacker_step: int = 1

    tflite_micro = Support()

    @property
    def context(self) -> int:
        return self.stacker_left_context + self.stacker_right_context

    @property
    def history(self) -> int:
        return self.context * self.num_channels

    def check_options(self) -> None:
        expect_within(1, INT32_MAX, num_channels=self.num_channels)
        left, right = self.stacker_left_context, self.stacker_right_context
        expect_within(0, _MAX_FRAMES // 2, stacker_left_context=left, stacker_right_context=right)
        expect_within(1, self.context + 1, stacker_step=self.stacker_step)

    def check(self) -> None:
        super().check()
        expect(
            self.x.shape == (self.num_channels,),
            f"option `num_channels` is {self.num_channels}, but its input is {self.x}",
        )

    def infer_all(self) -> list[InferredShape]:
        return [[self.history + self.num_channels], ()]

    def evaluate(self, x: Array, memory: Array) -> list[Array]:
        # The counter holds the inputs until the next stack is due, or 0 before the first.
        if not memory[-1]:
            memory[:] = [*np.tile(x, self.context), self.stacker_right_context + 1]
        due = memory[-1] == 1
        memory[-1] = self.stacker_step if due else memory[-1] - 1
        return [self.continued(x, memory)[0], np.array(due)]


@custom_operator("SignalOverlapAdd")
class OverlapAdd(Streaming):
    """Adds frames into a stream, each `frame_step` samples after the last. int16 saturates."""

    frame_step: int = 1

    signatures = ((DType.INT16,), (DType.FLOAT32,))
    stream_rank = 2
    tflite_micro = Support()

    @property
    def history(self) -> int:
        return size_hint(self.x.shape[-1]) - self.frame_step

    def check_options(self) -> None:
        expect_within(1, size_hint(self.x.shape[-1]), frame_step=self.frame_step)

    def infer(self) -> InferredShape:
        return [*self.x.shape[:-2], self.x.shape[-2] * self.frame_step]

    def evaluate(self, x: Array, memory: Array) -> Array:
        *leading, count, size = x.shape
        frames, step = x.reshape(self.streams, count, size), self.frame_step
        stream = np.pad(self.kept(memory), [(0, 0), (0, count * step)])
        for number in range(count if self.streams else 0):
            span = stream[:, number * step :][:, :size]
            total = span + frames[:, number].astype(np.float64)
            span[:] = np.clip(total, *DType.INT16.limits) if x.dtype == np.int16 else total
        self.kept(memory)[:] = stream[:, count * step :]
        return stream[:, : count * step].reshape(*leading, count * step)
