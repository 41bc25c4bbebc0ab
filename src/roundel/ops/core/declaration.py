"""Defines `Operator`, the base of all declarations, with its traits.

A declaration is one class that gives an operator's inputs, options, checks, shape rule, NumPy
meaning, derivative and traits. `registry.bind` makes an instance of it for a node.
"""

from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache
from inspect import get_annotations
from math import inf
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    TypeAlias,
    get_args,
    get_origin,
)

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array, Dim, DType, Node, Shape, Tensor
from roundel.ops.core.custom_options import custom_options
from roundel.ops.core.traits import (
    ActivationKind,
    AxisOrder,
    Changes,
    FixedScale,
    Forms,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)

if TYPE_CHECKING:
    from roundel.ops.core.batching import Batch, BatchResults
    from roundel.ops.core.value import Gradients, Value

#: An entry for each declared input, then for each output; the last serves any further outputs.
#: An entry is a type, or several of which any will do.
TypeSignature: TypeAlias = tuple[DType | tuple[DType, ...], ...]
#: None stands for a dimension that cannot be written in terms of the input's symbols.
InferredShape: TypeAlias = Sequence[Dim | None]


class ShapeUndecidedError(Exception):
    """Raised by a check or shape rule that cannot go on until the symbols have values."""


def require_static(dim: Dim) -> int:
    """Returns a dimension as a number. If it is symbolic, the model compiles for each shape."""
    if not isinstance(dim, int):
        raise ShapeUndecidedError
    return dim


class Arity(Enum):
    REQUIRED = auto()
    OPTIONAL = auto()
    #: All the remaining inputs.
    VARIADIC = auto()


_ARITIES: dict[object, Arity] = {
    Tensor: Arity.REQUIRED,
    Tensor | None: Arity.OPTIONAL,
    tuple[Tensor, ...]: Arity.VARIADIC,
}


class Operator:
    """The base of declarations. An instance is a declaration bound to one node.

    Attributes annotated as tensors are the inputs in order. Other annotated attributes
    are options, named as in the schema or the custom options; the class gives their defaults.

    Class variables are traits: the quantizer, the passes and training read them, and keep no
    lists of operators. The defaults are safe, and base classes set most of the rest.
    """

    name: ClassVar[str]
    options_table: ClassVar[str]
    #: The combinations of types that Roundel can run.
    signatures: ClassVar[Sequence[TypeSignature]]
    #: None if any number may be right, in which case `infer_all` decides.
    output_count: ClassVar[int | None] = 1
    #: The inputs whose values, not just their shapes, decide the shape of an output.
    shape_inputs: ClassVar[tuple[str, ...]] = ()
    #: Whether the first output's first dimension depends on the data. See `capacity`.
    sized_by_data: ClassVar[bool] = False
    #: Whether the result depends on nothing but the shapes of the inputs.
    reads_only_shapes: ClassVar[bool] = False
    #: Whether its float results are the same bits everywhere even without strict arithmetic,
    #: because it only moves or converts values.
    exact_in_floats: ClassVar[bool] = False
    #: The inputs that the operator updates. The update lasts if the input is a variable.
    state_inputs: ClassVar[tuple[str, ...]] = ()
    #: Whether a state input that the file does not mark as a variable is made one.
    promotes_state: ClassVar[bool] = False
    #: The options that hold the numbers of subgraphs, in the order of `Node.subgraphs`.
    subgraph_options: ClassVar[tuple[str, ...]] = ()
    #: The option that holds the number of a subgraph which is read as a formula, and never run.
    body_option: ClassVar[str] = ""

    # What the operator does to values.

    #: Whether it computes new values, or only copies them.
    value_flow: ClassVar[ValueFlow] = ValueFlow.COMPUTED
    #: Whether it only converts, selects or averages values, so that probabilities stay such.
    keeps_range: ClassVar[bool] = False
    #: Whether its result depends on which inputs are the greatest. Calibration never clips them.
    ranks_values: ClassVar[bool] = False
    #: Whether it takes quantized values as plain integers, so a new zero point changes its result.
    ignores_scales: ClassVar[bool] = False

    # Quantization. See also `sensitive_range`, `homogeneous_inputs` and `tflite_scale_ratio`.

    #: The forms that `quantize` may give it. With none, it stays in float.
    quantized_forms: ClassVar[Forms] = Forms.NONE
    #: Where its output's scale comes from, by TFLite's convention and by ONE's.
    tflite_scale: ClassVar[ScaleRule | FixedScale] = ScaleRule.CALIBRATED
    one_scale: ClassVar[ScaleRule | FixedScale] = ScaleRule.CALIBRATED
    #: The output-channel axis of `weights`, if it is quantized as a layer of x, weights and bias.
    weight_channel_axis: ClassVar[int | None] = None
    #: The inputs that say where in an image to read. The arithmetic before them stays in float.
    coordinate_inputs: ClassVar[tuple[str, ...]] = ()
    #: Whether its constants hold a number for each channel, which ONE stores as their scales.
    has_channel_constants: ClassVar[bool] = False

    # Saving as .tflite. These three are facts about one operator, so they are not inherited.

    #: What LiteRT and tflite-micro run of it. With None, they have no kernel for it.
    litert: ClassVar[Support | None] = None
    tflite_micro: ClassVar[Support | None] = None
    #: The operator's version in a file, by the type of its first input, where that is not 1.
    tflite_versions: ClassVar[Versions] = Versions()

    # Training. See also `vjp` and `vmap`.

    #: The inputs that training changes, where they are float constants.
    learned_inputs: ClassVar[tuple[str, ...]] = ()
    #: The family of activation function that it belongs to, if any.
    activation_kind: ClassVar[ActivationKind | None] = None
    #: Whether the last axis of its output holds channels or classes, whatever its input's did.
    defines_channels: ClassVar[bool] = False

    #: Filled in from the annotations.
    declared_inputs: ClassVar[dict[str, Arity]]
    declared_options: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        for trait in ("litert", "tflite_micro", "tflite_versions"):
            if trait not in vars(cls):
                setattr(cls, trait, getattr(Operator, trait))
        cls.declared_inputs, cls.declared_options = {}, {}
        # `get_type_hints` would resolve every trait again for each operator, which is slow.
        annotations = {
            name: annotation
            for base in reversed(cls.__mro__)
            if base is not Operator
            for name, annotation in get_annotations(base, eval_str=True).items()
        }
        for name, annotation in annotations.items():
            if annotation in _ARITIES:
                cls.declared_inputs[name] = _ARITIES[annotation]
            elif get_origin(annotation) is not ClassVar:
                cls.declared_options[name] = annotation

    def __init__(self, node: Node) -> None:
        self.node = node
        self.outputs = node.outputs
        #: If `sized_by_data`, where a kernel writes the length: one more output, an int64.
        self.length: Tensor | None = None
        if self.sized_by_data and node.output_shape_hints:
            self.outputs, self.length = node.outputs[:-1], node.outputs[-1]
        self._bind_inputs()
        self.bind_options()

    def _bind_inputs(self) -> None:
        node, declared = self.node, self.declared_inputs
        variadic = Arity.VARIADIC in declared.values()
        too_many = len(node.inputs) > len(declared) and not variadic
        if too_many or self.output_count not in (None, len(self.outputs)):
            gives = "several" if self.output_count is None else self.output_count
            raise ModelError(
                f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs, but takes "
                f"{len(declared)} ({', '.join(declared)}) and gives {gives}"
            )
        self.inputs = node.inputs + (None,) * (len(declared) - variadic - len(node.inputs))
        for number, (name, arity) in enumerate(declared.items()):
            taken = self.inputs[number : None if arity is Arity.VARIADIC else number + 1]
            if arity is not Arity.OPTIONAL and None in taken:
                raise ModelError(f"lacks its input `{name}`")
            setattr(self, name, taken if arity is Arity.VARIADIC else taken[0])

    def bind_options(self) -> None:
        node, declared = self.node, self.declared_options
        if not declared or not (node.options or node.op == "CUSTOM"):
            return
        if node.op == "CUSTOM" or node.options is None:
            given = custom_options(node, declared)
        elif node.options.table == self.options_table:
            given = dict(node.options.fields)
        else:
            raise ModelError(f"has {node.options.table} in place of {self.options_table}")
        for name in declared.keys() & given.keys():
            setattr(self, name, _option(name, declared[name], given[name]))

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def is_elementwise(self) -> bool:
        """Whether each result needs only the elements at its own place, after broadcasting.

        Passes then move reshapes and transposes past the operator.
        """
        return False

    def check(self) -> None:
        """Raises ModelError if the node is wrong, or UnsupportedError if it asks too much.

        Runs only once the types are known to be one of `signatures`.
        """

    def infer(self) -> InferredShape:
        """Returns the output's shape. Runs after `check`, once `shape_inputs` have values."""
        raise NotImplementedError

    def infer_all(self) -> Sequence[InferredShape]:
        """Takes the place of `infer` in an operator that has other than one output."""
        return [self.infer()]

    def capacity(self) -> Dim:
        """Returns the upper bound of the first dimension, if `sized_by_data`."""
        raise NotImplementedError

    @property
    def has_computed_shape(self) -> bool:
        return self.defines("computed_shape")

    def computed_shape(self, *args: Any) -> tuple["Value", Shape]:
        """Builds nodes that compute the output's first dimension, and returns the others too.

        The compiler uses it where the `shape_inputs` are not a few integers. It takes a `Value` for
        each input. For values that `infer` would refuse, the dimension must come out negative.
        """
        raise NotImplementedError

    def hidden_state(self) -> Tensor | None:
        """Returns any state that the operator keeps between runs without the file saying so.

        It arrives as a variable in the last declared input. This runs before `check`.
        """
        return None

    def evaluate(self, *args: Any, **kwargs: Any) -> Array | Sequence[Array]:
        """Computes the result in NumPy, from an array for each input, or None for an absent one.

        It returns an array if `output_count` is 1, and otherwise a sequence. It updates the
        arrays of its `state_inputs` in place.
        """
        raise NotImplementedError

    def evaluate_strict(self, *args: Any, **kwargs: Any) -> Array | Sequence[Array]:
        """Replaces `evaluate` for floats in a strict graph, where the kernel must match each bit.

        Define it if the float kernel rounds differently from `evaluate`. See `reference.strict`.
        """
        raise NotImplementedError

    def vjp(self, *args: Any, **kwargs: Any) -> "Gradients":
        """The gradients of the inputs. Takes that of the output, the output, then each input.

        Unless `output_count` is 1, the first two are lists. Everything is float32 and has a known
        shape. The caller sees to a fused activation, and sums a gradient back over broadcast axes.
        """
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Sequence["Value"]:
        """Computes the outputs with simpler operators, from a float32 `Value` for each input.

        Training differentiates the decomposition of an operator that has no `vjp`, and TFLite
        output uses it for one that LiteRT lacks. Raises UnsupportedError if there is none.
        """
        raise NotImplementedError

    def vmap(self, batch: "Batch") -> "BatchResults":
        """The batching rule: returns the outputs for all the copies of the graph in `batch`.

        With None, the operator runs once for each copy.
        """
        return None

    @property
    def permutable_inputs(self) -> Sequence[int]:
        """The layout rule: the positions of the inputs through which a transpose can be sunk.

        Given these inputs transposed, and the changes from `permuted`, the operator gives its
        outputs transposed likewise. It is empty if the operator is tied to its layout.
        """
        return range(len(self.node.operands)) if self.is_elementwise else ()

    def permuted(self, order: AxisOrder) -> Changes:
        """Returns the options and constants that change if `permutable_inputs` are transposed."""
        return {}

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        """The axes of `permutable_inputs` that the outputs lack."""
        return ()

    @classmethod
    def sensitive_range(cls, decay: float) -> tuple[float, float]:
        """Returns the input range beyond which the result changes by less than exp(-decay).

        Calibration spends no quantized values outside it.
        """
        return -inf, inf

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        """Returns the leading inputs for which f(x * s) = f(x) * s, with s > 0 for each channel.

        Cross-layer equalization passes its factors through them. It checks fused activations.
        """
        return ()

    def tflite_scale_ratio(self) -> float:
        """Returns the ratio of a quantized node's scales that TFLite's kernels need below 1."""
        return 0.0

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Operator, method)

    def macs(self) -> Dim:
        """Returns the number of multiply-accumulates in one evaluation."""
        return 0

    def check_types(self) -> None:
        inputs = tuple([tensor and tensor.dtype for tensor in self.inputs])
        declaration: type = type(self)
        if not _takes(declaration, inputs, tuple([tensor.dtype for tensor in self.outputs])):
            given, made = (
                ", ".join(str(tensor.dtype) for tensor in side[:24])
                for side in (self.node.operands, self.outputs)
            )
            raise UnsupportedError(f"from {given} to {made}")
        if any(tensor.is_encoded for tensor in self.node.operands):
            raise UnsupportedError("with a compressed input, or a sparse one that is no constant")

    @property
    def unknown_shape_inputs(self) -> list[Tensor]:
        """The `shape_inputs` whose values come only at run time."""
        tensors = (getattr(self, name) for name in self.shape_inputs)
        return [tensor for tensor in tensors if tensor is not None and tensor.value is None]


def types_of(signature: TypeSignature, entry: int) -> tuple[DType, ...]:
    allowed = signature[min(entry, len(signature) - 1)]
    return allowed if isinstance(allowed, tuple) else (allowed,)


@lru_cache(maxsize=1024)
def _takes(
    declaration: type[Operator], inputs: tuple[DType | None, ...], outputs: tuple[DType, ...]
) -> bool:
    declared = len(declaration.declared_inputs)
    entries = {(min(number, declared - 1), dtype) for number, dtype in enumerate(inputs) if dtype}
    entries.update(enumerate(outputs, declared))
    return any(
        all(dtype in types_of(signature, entry) for entry, dtype in entries)
        for signature in declaration.signatures
    )


def _option(name: str, annotation: Any, stored: Any) -> Any:
    if type(stored) is annotation:
        return stored
    try:
        if get_origin(annotation) is tuple:
            return () if stored is None else tuple(map(get_args(annotation)[0], stored))
        if annotation is str:
            return stored.decode(errors="replace") if isinstance(stored, bytes) else stored or ""
        return annotation(stored)
    except (TypeError, ValueError, OverflowError) as error:
        wanted = f"no {annotation.__name__}"
        if isinstance(annotation, type) and issubclass(annotation, IntEnum):
            wanted = f"none of {', '.join(member.name for member in annotation)}"
            wanted = f"text, not a {annotation.__name__}" if isinstance(stored, str) else wanted
        raise ModelError(f"option `{name}` is {stored!s:.40}, which is {wanted}") from error
