"""List the styles in which models write a tool's arguments as a flat list of XML-like elements.

To add one, add a row to `STYLES`. Its name is then a `style` of a tag's `json_schema` format, and
`xml_arguments` writes it.
"""

from __future__ import annotations

from typing import NamedTuple


class XmlStyle(NamedTuple):
    """An argument is `before_key`, its key, `after_key`, its value, and `closing`.

    In `after_key`, {type} is the value's JSON type, {is_string} is `true` or `false`, and one line
    end stands for any white space.
    """

    before_key: str
    after_key: str
    closing: str
    pads_text: bool = False  # whether the parser takes one line end off each side of a string
    strips_text: bool = False  # whether it takes all white space off

    @property
    def markers(self) -> tuple[str, ...]:
        """Return the markup that parsers look for anywhere, and that no value may hold."""
        return self.before_key, self.closing

    @property
    def tells_type(self) -> bool:
        return "{type}" in self.after_key or "{is_string}" in self.after_key


STYLES = {
    "qwen_xml": XmlStyle("<parameter=", ">", "</parameter>", pads_text=True),
    "minimax_xml": XmlStyle('<parameter name="', '">', "</parameter>"),
    "glm_xml": XmlStyle("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    "deepseek_xml": XmlStyle(
        '<｜DSML｜parameter name="', '" string="{is_string}">', "</｜DSML｜parameter>"
    ),
    "deepseek_v4_1_xml": XmlStyle(
        '<｜DSML｜ parameter name="', '" string="{is_string}">', "</｜DSML｜ parameter>"
    ),
    "kimi_k3_xml": XmlStyle(
        '<|open|>argument key="', '" type="{type}"<|sep|>', "<|close|>argument<|sep|>"
    ),
    # xgrammar does not know these.
    "mimo_xml": XmlStyle("<parameter=", ">", "</parameter>"),
    "dots_xml": XmlStyle('<parameter name="', '">', "</parameter>", strips_text=True),
    "hy_v4_xml": XmlStyle("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    "k2_horizon_xml": XmlStyle(
        "<ifm|arg_key>", "</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>"
    ),
}
