"""Declares the LSTM operators, and sorts their many inputs into layers."""

from collections.abc import Sequence
from math import inf
from typing import ClassVar

from roundel.errors import UnsupportedError
from roundel.ir import DType, Node, Tensor
from roundel.ops.core.checks import expect
from roundel.ops.core.declaration import TypeSignature
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, Support
from roundel.ops.recurrent.integer_lstm import IntegerLstmLayer
from roundel.ops.recurrent.lstm_layer import Gate, LstmLayer
from roundel.ops.recurrent.projection import HYBRID, Projection
from roundel.ops.recurrent.sequence import Bidirectional, Recurrent, RecurrentLayer, Sequential

_F32, _I8, _I16, _I32 = DType.FLOAT32, DType.INT8, DType.INT16, DType.INT32
_ABSENT = (None,) * 4
_HYBRID_WEIGHTS: TypeSignature = (*[HYBRID] * 11, *[_F32] * 4, HYBRID, _F32)


def _integer_signature(activations: DType, bias: DType) -> TypeSignature:
    weights = *[_I8] * 8, *[_I16] * 3, *[bias] * 4, _I8, bias
    return (activations, *weights, activations, _I16, *[_I16] * 4, activations)


def _all_or_none(what: str, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    given = tuple(filter(None, tensors))
    expect(len(given) in (0, len(tensors)), f"it has {what} for only some of its gates")
    return given


def _within(clip: float) -> tuple[float, float]:
    return (-clip, clip) if clip > 0 else (-inf, inf)


class LstmBase(Recurrent):
    """The base of the LSTMs. Without weights (CIFG), the input gate is 1 - the forget gate."""

    input_to_input: Tensor | None
    input_to_forget: Tensor
    input_to_cell: Tensor
    input_to_output: Tensor
    recurrent_to_input: Tensor | None
    recurrent_to_forget: Tensor
    recurrent_to_cell: Tensor
    recurrent_to_output: Tensor
    cell_to_input: Tensor | None
    cell_to_forget: Tensor | None
    cell_to_output: Tensor | None
    input_bias: Tensor | None
    forget_bias: Tensor
    cell_bias: Tensor
    output_bias: Tensor
    projection: Tensor | None
    projection_bias: Tensor | None
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    asymmetric_quantize_inputs: bool = False

    #: Whether tflite-micro has the operator, if only without the optional weights.
    is_in_micro: ClassVar[bool] = False

    def layer(
        self,
        sources: Sequence[Tensor],
        own: Sequence[Tensor | None],
        states: tuple[Tensor, Tensor],
        norms: Sequence[Tensor | None] = _ABSENT,
        aux_weights: Sequence[Tensor | None] = _ABSENT,
    ) -> RecurrentLayer:
        """Builds a layer. `own` is laid out as the inputs `input_to_input` to `projection_bias`."""
        used = slice(0 if own[0] else 1, 4)
        gates = tuple(Gate)[used]
        expect(bool(own[0]) == bool(own[4]), "its input gate has only one of its two matrices")
        asymmetric = self.asymmetric_quantize_inputs
        weights, recurrent = (tuple(filter(None, own[first : first + 4])) for first in (0, 4))
        peeking = [gate for gate in gates if gate is not Gate.CELL]
        peepholes = _all_or_none("peepholes", own[8:11][used])
        biases = _all_or_none("a bias", own[11:15][used])
        scales = _all_or_none("layer normalization", norms[used])
        input_projections = [Projection(sources[0], weights, () if scales else biases, asymmetric)]
        if len(sources) > 1:
            aux = _all_or_none("auxiliary weights", aux_weights[used])
            input_projections.append(Projection(sources[1], aux, (), asymmetric))
        (hidden, cell), (projection, bias) = states, own[15:]
        expect(projection or not bias, "it has a bias for a projection, but no projection")
        projecting = None
        if projection:
            biased, bounds = (bias,) if bias else (), _within(self.proj_clip)
            projecting = Projection(hidden, (projection,), biased, asymmetric, bounds=bounds)
        layer = LstmLayer(
            input_projections=tuple(input_projections),
            recurrent=Projection(hidden, recurrent, (), asymmetric),
            activation=self.fused_activation_function,
            cell=cell,
            gates=gates,
            peepholes=dict(zip(peeking, peepholes, strict=False)),
            norms=dict(zip(gates, zip(scales, biases, strict=False), strict=False)),
            projection=projecting,
            cell_bounds=_within(self.cell_clip),
        )
        if self.x.dtype is _F32:
            return layer
        plain = self.is_in_micro and len(gates) == 4 and not (peepholes or scales or projection)
        return IntegerLstmLayer(
            **vars(layer), intermediates=self.node.intermediates, is_plain=plain
        )


class UnidirectionalLstm(LstmBase):
    hidden: Tensor
    cell: Tensor
    input_norm: Tensor | None
    forget_norm: Tensor | None
    cell_norm: Tensor | None
    output_norm: Tensor | None

    signatures = (
        (_F32,),
        (_F32, *_HYBRID_WEIGHTS, _F32),
        _integer_signature(_I8, _I32),
        _integer_signature(_I16, DType.INT64),
    )
    state_inputs = ("hidden", "cell")

    def unchecked_layers(self) -> list[RecurrentLayer]:
        return [self.layer([self.x], self.inputs[1:18], (self.hidden, self.cell), self.inputs[20:])]


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", options="UnidirectionalSequenceLSTMOptions")
class SequenceLstm(UnidirectionalLstm, Sequential):
    """Long short-term memory over a sequence, with any peepholes, projection and normalization."""

    diagonal_recurrent_tensors: bool = False

    is_in_micro = True
    quantized_forms = Forms.INT8
    litert = Support()
    tflite_micro = Support("float32 qint8 qint16")

    def check(self) -> None:
        if self.diagonal_recurrent_tensors:
            raise UnsupportedError("with diagonal recurrent weights")
        super().check()


@operator("LSTM", options="LSTMOptions")
class Lstm(UnidirectionalLstm):
    """One step of UNIDIRECTIONAL_SEQUENCE_LSTM."""

    input_rank = 2
    litert = Support()

    def __init__(self, node: Node) -> None:
        # The basic kernel has other inputs and outputs, so nothing of it could be bound.
        if node.options and node.options.fields.get("kernel_type"):
            raise UnsupportedError("with the basic kernel")
        super().__init__(node)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", options="BidirectionalSequenceLSTMOptions")
class BidirectionalLstm(LstmBase, Bidirectional):
    """An LSTM forward through a sequence, and another backward."""

    backward_input_to_input: Tensor | None
    backward_input_to_forget: Tensor
    backward_input_to_cell: Tensor
    backward_input_to_output: Tensor
    backward_recurrent_to_input: Tensor | None
    backward_recurrent_to_forget: Tensor
    backward_recurrent_to_cell: Tensor
    backward_recurrent_to_output: Tensor
    backward_cell_to_input: Tensor | None
    backward_cell_to_forget: Tensor | None
    backward_cell_to_output: Tensor | None
    backward_input_bias: Tensor | None
    backward_forget_bias: Tensor
    backward_cell_bias: Tensor
    backward_output_bias: Tensor
    backward_projection: Tensor | None
    backward_projection_bias: Tensor | None
    hidden: Tensor
    cell: Tensor
    backward_hidden: Tensor
    backward_cell: Tensor
    aux: Tensor | None
    aux_to_input: Tensor | None
    aux_to_forget: Tensor | None
    aux_to_cell: Tensor | None
    aux_to_output: Tensor | None
    backward_aux_to_input: Tensor | None
    backward_aux_to_forget: Tensor | None
    backward_aux_to_cell: Tensor | None
    backward_aux_to_output: Tensor | None
    time_major: bool = True

    signatures = ((_F32,), (_F32, *_HYBRID_WEIGHTS * 2, *[_F32] * 5, *[HYBRID] * 8, _F32))
    state_inputs = ("hidden", "cell", "backward_hidden", "backward_cell")
    litert = Support()

    def unchecked_layers(self) -> list[RecurrentLayer]:
        inputs = self.inputs
        ahead, back = self.sources(self.aux, (self.aux_to_forget, self.backward_aux_to_forget))
        back_states = self.backward_hidden, self.backward_cell
        return [
            self.layer(ahead, inputs[1:18], (self.hidden, self.cell), aux_weights=inputs[40:44]),
            self.layer(back, inputs[18:35], back_states, aux_weights=inputs[44:]),
        ]
