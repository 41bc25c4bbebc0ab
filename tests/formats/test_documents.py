"""Checks the strict JSON that settings, manifests and schemas are written in."""

from math import isnan

import pytest

from roundel.errors import FileError
from roundel.formats.documents import parse_json


def test_only_a_key_with_two_values_is_a_repeat():
    assert isnan(parse_json(b'{"a": NaN, "b": 1, "b": 1}')["a"])
    with pytest.raises(FileError, match="gives 'b' twice"):
        parse_json(b'{"b": 1, "b": 2}')
