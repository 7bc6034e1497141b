import pytest

from tensorkiln.base.errors import InputError
from tensorkiln.cli.shapes import parse_shapes


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:[1,3] b:[0]", {"a": (1, 3), "b": (0,)}),
        (" a: [1, 3], scalar:[] ", {"a": (1, 3), "scalar": ()}),
        ("/layer.0/Add:0:[2] my input:[3]", {"/layer.0/Add:0": (2,), "my input": (3,)}),
        ('it\'s "x":[1] 输入[0]:[2]', {'it\'s "x"': (1,), "输入[0]": (2,)}),
        ("{a}:[1]", {"{a}": (1,)}),
        ('{" a:[1] b": [2, 3]}', {" a:[1] b": (2, 3)}),
    ],
)
def test_shapes_are_read(text, shapes):
    assert parse_shapes(text) == shapes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read"),
        ("a:1,3", "Cannot read"),
        ("a:[1] b:[2", r"Cannot read 'b:\[2'"),
        ("a:[1] a:[1]", "'a' twice"),
        ("a:[1,-2]", "whole number"),
        ("a:[1,,2]", "whole number"),
        ("a:[batch]", "whole number"),
        ('{"a": [1.5]}', "whole number"),
        ('{"a": 1}', "Cannot read"),
    ],
)
def test_malformed_shapes_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_shapes(text)
