"""Turn Lark's strings, ranges, tokens and regexes into trees, and list its common terminals."""

from __future__ import annotations

import re

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.compiler.grammar.tree import Expression, Pattern, Tokens
from vllm_structured_plugin.compiler.regex import charset, syntax, wide_escapes
from vllm_structured_plugin.compiler.regex import tree as regex_tree
from vllm_structured_plugin.compiler.regex.expressions import Characters

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBER = f"(?:{_FLOAT}|[0-9]+)"

# What `%import common.NAME` gives.
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "_STRING_INNER": ".*?",
    "_STRING_ESC_INNER": r"(?:[^\\\n]|\\.)*?",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}
MODULES = {"common": COMMON, "unicode": {"WS_INLINE": r"[ \t\xa0]+", "WS": r"[ \t\xa0\f\r\n]+"}}

_ESCAPE = re.compile(r"\\(?:(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})|(.))")
_ESCAPED = dict(zip("bfnrt\\/\"'", "\b\f\n\r\t\\/\"'", strict=True))
_IDS = re.compile(r"(?P<first>[0-9]{1,9})(?:-(?P<last>[0-9]{1,9}))?")
_FLAGS = "imsxu"


def text_of(quoted: str) -> str:
    """Unquote a string. As in Lark, an unknown escape keeps its backslash."""

    def unescaped(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[0])

    text = _ESCAPE.sub(unescaped, quoted[1:-1])
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins pairs


def of_string(quoted: str) -> Expression:
    if quoted.endswith("i"):
        return of_regex(re.escape(text_of(quoted.removesuffix("i"))), flags="i")
    return text_of(quoted).encode()


def of_range(first: str, last: str) -> Expression:
    low = text_of(first)
    high = text_of(last)
    if len(low) != 1 or len(high) != 1 or low > high:
        raise refusal("invalid", "a range must run upwards, from one character to another")
    return Characters(charset.intersect(((ord(low), ord(high)),), charset.ANY))


def of_token(text: str) -> Expression:
    """Read `<name>`, `<[1-5,7]>`, `<[^7]>` or `<[*]>`."""
    if not (text.startswith("<[") and text.endswith("]>")):
        return Tokens((text,))
    ids = text[2:-2].replace(" ", "")
    if ids == "*":
        return Tokens((), is_negated=True)
    listed: list[int | range] = []
    for part in ids.removeprefix("^").split(","):
        found = _IDS.fullmatch(part)
        if not found or int(found["last"] or part) < int(found["first"]):
            raise refusal("invalid", "tokens are listed by ids and rising ranges, as in <[1-5,7]>")
        first = int(found["first"])
        listed.append(range(first, int(found["last"]) + 1) if found["last"] else first)
    return Tokens(tuple(listed), is_negated=ids.startswith("^"))


def of_regex(pattern: str, flags: str = "") -> Expression:
    if not set(flags) <= set(_FLAGS):
        raise refusal("invalid", f"a regex takes only the flags {', '.join(_FLAGS)}")
    if flags:
        pattern = f"(?{flags}){pattern}"
    regex = syntax.parse(wide_escapes.repaired(pattern))
    items = regex.items
    if items and isinstance(items[0], regex_tree.Start):  # it stands for the terminal's own start
        items = items[1:]
    if items and isinstance(items[-1], regex_tree.End):
        items = items[:-1]
    return Pattern((regex_tree.Group(items, flags_on=regex.flags, flags_off=0),))
