"""Parameters of tools."""

from harness.text import record

PLAIN = record(
    unit={"type": "string", "enum": ["c", "f"]},
    count={"type": "integer", "minimum": 2, "maximum": 9},
    flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
)
_SPOT = {"$ref": "#/$defs/Spot"}
# Values whose type a parser cannot read off their own `type`.
_INDIRECT = {
    "spot": _SPOT,
    "maybe": {"anyOf": [_SPOT, {"type": "null"}]},
    "merged": {"allOf": [_SPOT]},
    "mode": {"type": "string", "enum": ["a"], "nullable": True},
    "pair": {"properties": {"a": {"const": 1}}, "required": ["a"]},
    "ones": {"items": {"const": 1}, "maxItems": 1},
    "upper": {"type": "STRING", "pattern": "^12$"},
    "short": {"type": "str", "pattern": "^12$"},
    "word": {"type": "string", "enum": ["null"]},
}
RICH = {
    **PLAIN,
    "properties": {
        **PLAIN["properties"],
        "note": {"type": "string", "minLength": 3, "maxLength": 4},
        "line": {"type": "string", "pattern": "^ ?[a-c]{2}\n?$"},
        **_INDIRECT,
        "even": {"type": "integer", "minimum": 0, "maximum": 20, "multipleOf": 2},
    },
    "required": [*PLAIN["required"], "note", "line", *_INDIRECT],
    "$defs": {"Spot": record(x={"type": "integer", "minimum": 0, "maximum": 5})},
}
# The same without slips, for a validator that knows only the standard.
RICH_AS_MEANT = {
    **RICH,
    "properties": {
        **RICH["properties"],
        "mode": {"enum": ["a", None]},
        "pair": record(a={"const": 1}),
        "ones": {"enum": [[], [1]]},
        "upper": {"const": "12"},
        "short": {"const": "12"},
    },
}
OTHER = record(on={"type": "boolean"})
TEXT = {"type": "string"}
IMPERFECT = {
    "a_set": {"properties": {"a": {"type": "array", "items": TEXT, "uniqueItems": True}}},
    "dangling": {"type": "object", "properties": {"a": {"$ref": "#/components/User"}}},
    "no_properties": {"type": "object", "properties": [], "required": None},
    "flag_inside": {"type": "object", "properties": {"a": {**TEXT, "required": True}}},
    "flag_outside": {"type": "object", "properties": {"a": True}, "required": True},
    "empty_enum": {"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]},
    "twice": {"type": "object", "properties": {"a": {**TEXT, "pattern": r"^(.)\1$"}}},
    "one_item": {**record(a={"$ref": "#/$defs/Item"}), "$defs": {"Item": {"const": 1}}},
    "another_item": {**record(a={"$ref": "#/$defs/Item"}), "$defs": {"Item": {"const": 2}}},
    "listed_defs": {"type": "object", "$defs": []},
    "nothing": None,
}
