"""Recipes against ONE's own, and against the listing of its language."""

import json
from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from hypothesis import settings

from roundel.formats.flatbuffer import schema
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.recipe import custom, language
from roundel.formats.recipe.grammar import new_recipe, parse_recipe
from roundel.formats.recipe.reader import build_model
from roundel.ir import Model
from tests.support.recipes import as_circle, assert_lossless, built, through_circle, written

RENAMED = {
    "activation": "fused_activation_function",
    "squeeze_dim": "squeeze_dims",
    "adj_x": "adjoint_lhs",
    "adj_y": "adjoint_rhs",
}


@pytest.fixture(scope="module")
def dialects(corpus):
    listing = json.loads((corpus.parent / "reference" / "recipe-fields.json").read_text())
    return {name: listing[name] for name in ("tflchef", "circlechef")}


def fields_of(dialect, message):
    """Each field's name, type, whether it is repeated, and default."""
    for name, declared in dialect["messages"][message].items():
        kind, _, default = declared.partition("=")
        if kind in dialect["enums"]:
            members = dialect["enums"][kind]
            # A type left out is FLOAT32 here, as in tflchef, though circlechef lists it later.
            default = members[default] if default else 0
        else:
            default = json.loads(default or "0")
        yield name, kind.removesuffix("[]"), kind.endswith("[]"), default


def is_within(dialect, message, name="ModelRecipe"):
    kinds = {field: kind for field, kind, *_ in fields_of(dialect, name)}
    if name == "TensorFiller" and message.tag not in ("explicit", "constant", "gaussian"):
        return False
    if name == "Operation":
        custom_code = f":{message.custom_code}" if message.custom_code else ""
        if message.type + custom_code not in dialect["operators"]:
            return False
    for field, value in message.ListFields():
        kind = kinds.get(field.name)
        if kind is None or value not in dialect["enums"].get(kind, {"": value}).values():
            return False
        if kind in dialect["messages"]:
            parts = [value] if hasattr(value, "ListFields") else value
            if not all(is_within(dialect, part, kind) for part in parts):
                return False
    return True


@pytest.mark.parametrize("name", ["tflchef", "circlechef"])
def test_every_message_field_default_and_enumeration_is_as_in_one(dialects, name):
    dialect, seen = dialects[name], set()

    def compare(message, blank):
        seen.add(message)
        for field, kind, repeated, default in fields_of(dialect, message):
            ours, value = blank.DESCRIPTOR.fields_by_name[field], getattr(blank, field)
            assert hasattr(value, "extend") == repeated, (message, field)
            if kind in dialect["messages"]:
                compare(kind, value.add() if repeated else value)
                continue
            if kind in dialect["enums"]:
                members = {member.name: member.number for member in ours.enum_type.values}
                assert dialect["enums"][kind].items() <= members.items()
            else:
                assert FieldDescriptorProto.Type.Name(ours.type) == f"TYPE_{kind.upper()}", field
            assert float(value or 0) == pytest.approx(float(default)), (message, field)

    compare("ModelRecipe", new_recipe())
    # The messages that no field refers to are all empty.
    assert not any(dialect["messages"][m] for m in dialect["messages"].keys() - seen)


@pytest.mark.parametrize("name", ["tflchef", "circlechef"])
def test_every_operator_string_means_what_it_does_in_one(dialects, name):
    dialect = dialects[name]
    for spelled, listed in dialect["operators"].items():
        kind, _, code = spelled.partition(":")
        field, values = listed.get("field", ""), {}
        if field:
            message = dialect["messages"]["Operation"][field]
            for option, option_kind, _, default in fields_of(dialect, message):
                values[option] = int(not default) if option_kind != "TensorType" else 3
        options = " ".join(f"{option}: {value}" for option, value in values.items())
        text = f'type: "{kind}" custom_code: "{code}" ' + (field and f"{field} {{ {options} }}")
        model = built(f"operand {{}} operation {{ {text} }}")
        (node,) = model.main.nodes
        assert (node.op, language.OPERATOR_SYNTAX[node.op].type) == (listed["code"], kind)
        if code:
            assert custom.KNOWN[code].field == field
        elif name == "circlechef" and kind in ("Quantize", "Dequantize"):
            # circlechef gives these an empty table and tflchef none, which means the same.
            assert node.options is None
        elif "table" in listed:
            expected = schema.to_record(schema.object_class(listed["table"])()).fields
            expected |= {RENAMED.get(option, option): value for option, value in values.items()}
            assert node.options.table == listed["table"]
            assert {k: np.ravel(v)[0] for k, v in node.options.fields.items()} == expected
        else:
            assert node.options is None
        assert any(is_within(d, parse_recipe(written(model).encode())) for d in dialects.values())


def test_every_recipe_survives_the_way_to_circle_and_back(corpus, dialects):
    def structure(model):
        emptied = {t: replace(t, data=None) for graph in model.graphs for t in graph.tensors}
        graphs = tuple(graph.rewired(emptied) for graph in model.graphs)
        constants = [tensor.data is not None and tensor.data.size for tensor in emptied]
        return as_circle(Model(graphs)), constants, len(model.signatures)

    paths = sorted((corpus / "recipes").glob("*/*.recipe"))
    assert len(paths) == 415
    for path in paths:
        first = through_circle(build_model(parse_recipe(path.read_bytes())))
        text = written(first)
        recipe = parse_recipe(text.encode())
        second = build_model(recipe)
        assert structure(second) == structure(first), path.name
        assert written(second) == text, path.name
        assert any(is_within(dialect, recipe) for dialect in dialects.values()), path.name


def test_every_model_survives_a_recipe_with_weights(corpus):
    paths = sorted((corpus / "models").glob("*.tflite"))
    assert len(paths) == 35
    # The large ones add time and no new feature, so only a thorough run takes them.
    for path in (p for p in paths if p.stat().st_size < 1e6 or not settings().derandomize):
        assert_lossless(read_model(path.read_bytes(), Dialect.TFLITE))
