"""Checks the evaluator of `.rule` files, on which the corpus tests of the passes rest."""

import pytest

from tests.support.recipes import DENSE, as_circle, built
from tests.support.rules import assert_rules_hold, broken_rules


@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("verify_file_format", "1"),
        ("op_count FULLY_CONNECTED", "1"),
        ("op_count FULLY", "0"),
        ("op_count 'CUSTOM(Erf)'", "0"),
        ("all_op_count", "1"),
        ("op_version FULLY_CONNECTED", "1"),
        ("tensor_dtype w", "FLOAT32"),
        ("tensor_shape x", "[-1,3]"),
        ("const_count w", "1"),
        ("const_count x", "0"),
        ("conv2d_weight_not_constant", "0"),
    ],
)
def test_each_function_gives_its_value(call, value):
    rules = f"""# both ways\nRULE "IS" $({call}) '=' {value}\nRULE "NOT" $({call}) '!=' {value}"""
    (broken,) = broken_rules(rules, built(DENSE))
    assert broken.startswith('"NOT"')


def test_a_missing_tensor_breaks_any_rule():
    assert broken_rules("RULE A $(tensor_dtype nothing) '!=' INT8", built(DENSE))


def test_files_are_judged_and_numbers_compare_as_numbers(tmp_path):
    (tmp_path / "m.circle").write_bytes(as_circle(built(DENSE)))
    (tmp_path / "m.rule").write_text("RULE A $(file_size) '>' 99\nRULE B $(file_size) '<' 99")
    with pytest.raises(AssertionError, match=r"m\.rule: B: file_size is \d+, not < 99$"):
        assert_rules_hold(tmp_path / "m.rule", tmp_path / "m.circle")
