"""YAML is read as the JSON that its author meant."""

import pytest

from vllm_structured_plugin.cli.files import InputError, parse_yaml


@pytest.mark.parametrize(
    "word", "no on y 2024-01-01 2024-01-01T10:00:00Z 2024-13-45 12:30 = 007 2024_01 1.2.3".split()
)
def test_what_looks_like_something_else_is_a_string(word):
    assert parse_yaml(f"- {word}") == [word]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("1e3", 1000.0),
        ("-.5e3", -500.0),
        ("0", 0),
        ("-12", -12),
        ("0x1F", 31),
        ("True", True),
        ("~", None),
    ],
)
def test_numbers_booleans_and_null(word, value):
    (parsed,) = parse_yaml(f"- {word}")
    assert (parsed, type(parsed)) == (value, type(value))


def test_keys_are_strings_and_a_repeated_one_takes_its_last_value():
    assert parse_yaml("200: a\n2024-01-01: b\n200: c") == {"200": "c", "2024-01-01": "b"}


def test_a_mapping_can_be_merged_into_another():
    merged = parse_yaml("a: &base {x: 1, y: 1}\nb: {<<: *base, y: 2}")["b"]
    assert merged == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    "text", ["a: &a [*a]", "a: !!set {x}", "? [1]\n: 2", "a: !Ref b", "a: !!bool maybe"]
)
def test_what_json_cannot_hold_is_an_error(text):
    with pytest.raises(InputError, match="not YAML"):
        parse_yaml(text)


@pytest.mark.parametrize("word", ["1_0.5", ".inf", ".nan", "._"])
def test_what_json_has_no_number_for_is_a_string(word):
    assert parse_yaml(f"- {word}") == [word]


@pytest.mark.filterwarnings("error")
def test_an_anchor_may_be_used_again():
    assert parse_yaml("a: &x 1\nb: &x 2\nc: *x")["c"] == 2


def test_a_second_merge_key_is_an_error_rather_than_ignored():
    with pytest.raises(InputError, match=r"line 3.*duplicate"):
        parse_yaml("a: &x {p: 1}\nb: &y {q: 2}\nc: {<<: *x, <<: *y}")


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2", "1.3"])
def test_the_version_that_a_file_names_changes_no_key_or_value(version):
    assert parse_yaml(f"%YAML {version}\n---\ny: [no, 1:30]") == {"y": ["no", "1:30"]}
