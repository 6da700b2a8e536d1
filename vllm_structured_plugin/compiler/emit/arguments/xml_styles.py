"""List the styles in which models write a tool's arguments as a flat list of XML-like elements.

To add one, add a row to `STYLES`. Its name is then a `style` of a tag's `json_schema` format, and
`xml_arguments` writes it.
"""

from __future__ import annotations

from typing import NamedTuple


class XmlStyle(NamedTuple):
    """An argument is `before_key`, its key, `after_key`, its value, and `closing`.

    In `after_key`, {type} is the value's JSON type, {declared} is its type as a schema declares it,
    {is_string} is `true` or `false`, and a line end stands for any white space.
    """

    before_key: str
    after_key: str
    closing: str
    pads_text: bool = False  # whether the parser takes one line end off each side of a string
    strips_text: bool = False  # whether it takes all white space off
    has_cdata: bool = False  # whether it reads XML's entities, and strings in a CDATA section
    other_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """Return the markup that parsers look for anywhere, and that no value may hold."""
        return self.before_key, self.closing, *self.other_markers

    @property
    def tells_type(self) -> bool:
        return any(field in self.after_key for field in ("{type}", "{declared}", "{is_string}"))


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
    "k2_horizon_typed_xml": XmlStyle(
        "<ifm|arg_key>",
        "</ifm|arg_key>\n<ifm|arg_type>{declared}</ifm|arg_type>\n<ifm|arg_value>",
        "</ifm|arg_value>",
    ),
    "minicpm_xml": XmlStyle(
        '<param name="',
        '">',
        "</param>",
        has_cdata=True,
        other_markers=("<param ", "<param>", "</function>", "<![CDATA["),
    ),
    "muse_xml": XmlStyle(
        '<atem:parameter name="', '">', "</atem:parameter>", other_markers=("</atem:invoke>",)
    ),
    "step3_xml": XmlStyle(
        '<steptml:parameter name="', '">', "</steptml:parameter>", strips_text=True
    ),
}


def named(name: str) -> XmlStyle | None:
    """Find a style. In `glm_xml+:a1`, each marker has a suffix, as in `<arg_key:a1>`."""
    base, _, suffix = name.partition("+")
    style = STYLES.get(base)
    if style is None:
        return None
    markups = (style.before_key, style.after_key, style.closing)
    before_key, after_key, closing = (markup.replace(">", f"{suffix}>") for markup in markups)
    return style._replace(before_key=before_key, after_key=after_key, closing=closing)
