"""Define the standard formats as regexes, each after the grammar in its RFC.

A format is enforced if it is in `FORMATS`. Its pattern is in Python's syntax and must match the
whole string. It becomes a DFA, so write a bound on the whole length as `max_length`.
"""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    pattern: str
    max_length: int | None = None  # in characters
    superset: str | None = None  # if some validator takes more: a pattern for at least all that


# RFC 3339. Leap seconds and the year 0 are left out: few parsers take them.
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    "(?:(?!0000)[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    f"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_ANY_DATE = f"(?:{_DATE}|0000-[0-9]{{2}}-[0-9]{{2}})"
_ANY_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-][0-9]{{2}}(?::?[0-9]{{2}})?)\n?"
_DURATION_TIME = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DURATION_DATE = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

# RFC 3986 and 4291.
_HEX = "[0-9A-Fa-f]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_ESCAPE = f"%{_HEX}{{2}}"
# What an IRI may hold beyond a URI (RFC 3987).
_UNICODE = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "".join(
    rf"\U{plane:04x}0000-\U{plane:04x}fffd" for plane in range(1, 14)
)


def _ipv6() -> str:
    """Match eight groups, or fewer around a "::". The last two may be an IPv4 address."""
    last_two = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
    tails = [*(f"(?:{_GROUP}:){{{count}}}{last_two}" for count in range(5, -1, -1)), _GROUP, ""]
    heads = ["", *(f"(?:(?:{_GROUP}:){{0,{count}}}{_GROUP})?" for count in range(7))]
    shortened = (f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True))
    return f"(?:(?:{_GROUP}:){{6}}{last_two}|{'|'.join(shortened)})"


def _uri(letters: str, *, relative: bool, address: str = _ipv6()) -> str:
    """Match a URI that may also hold `letters`. With `relative`, the scheme is optional."""

    def char(extra: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={letters}{extra}-]|{_ESCAPE})"

    authority = rf"//(?:{char(':')}*@)?(?:\[{address}\]|{char('')}*)(?::[0-9]*)?"
    segments = f"(?:/{char(':@/')}*)?"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    rooted = f"{authority}{segments}|/(?:{char(':@')}{char(':@/')}*)?|"
    before_rooted = f"(?:{scheme})?" if relative else f"(?:{scheme})"
    path = f"{before_rooted}(?:{rooted})|{scheme}{char(':@')}{char(':@/')}*"
    if relative:  # a colon in the first segment would make it a scheme
        path += f"|{char('@')}+{segments}"
    return rf"(?:{path})(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


def _uri_format(letters: str, *, relative: bool) -> Format:
    """Validators also take future kinds of address, and private characters in an IRI."""
    any_letters = r"\x80-\U0010ffff" if letters else ""
    superset = _uri(any_letters, relative=relative, address=r"[^\]]+")
    return Format(_uri(letters, relative=relative), superset=rf"{superset}\n?")


def _host(letters: str, quantifier: str) -> str:
    """Match a host name. The quantifier is for the inner characters of each label."""
    label = f"[{letters}](?:[{letters}-]{quantifier}[{letters}])?"
    return rf"{label}(?:\.{label})*"


def _email(letters: str, host: str) -> str:
    """Match dotted atoms or a quoted string, then a host or an IPv4 address in brackets."""
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    return rf'(?:{atom}(?:\.{atom})*|"(?:[ !#-\[\]-~]|\\[ -~])+")@(?:{host}|\[{_IPV4}\])'


def _regex(depth: int) -> str:
    """Match regexes that every dialect takes. Nested brackets are not regular, hence the depth."""
    escape = r"\\[dDsSwWnrt.*+?^$|(){}\[\]\\/-]"
    member = rf"(?:a-z|a-f|A-Z|A-F|0-9|1-9|[^\[\]\\^-]|{escape})"
    atom = rf"[^\\^$*+?(){{}}\[\]|]|{escape}|\[\^?{member}+-?\]"
    if depth:
        atom += rf"|\((?:\?[:=!])?{_regex(depth - 1)}\)"
    # {low,high} must have low <= high, which is sure if low has one digit.
    ranges = "|".join(f"{low},(?:[{low}-9]|[1-9][0-9]{{1,2}})?" for low in range(10))
    return rf"(?:(?:{atom})(?:(?:[*+?]|\{{(?:[0-9]{{1,3}}|{ranges})\}})\??)?|[|^$]|\\b)*"


# Lower-case Latin, Greek and Cyrillic, kana, Han and Hangul: valid anywhere in an IDNA label.
_IDN = (
    r"\xe0-\xf6\xf8-\xff\u03b1-\u03c9\u0430-\u044f"
    r"\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"
)
# No "--" as the third and fourth characters, and at most 15 in all: a label grows in Punycode.
_IDN_LABEL = rf"(?![^.]{{2}}--)(?![^.]{{16}})[a-z0-9{_IDN}]+(?:-+[a-z0-9{_IDN}]+)*"

# "xn--" starts a label in Punycode, which no regex can check.
_NO_PUNYCODE = r"(?!(?:.*\.)?[Xx][Nn]--)"
_ANY_HOST = r"(?:[A-Za-z0-9_.-]|[^\x00-\x7f])+\n?"
_ANY_EMAIL = "(?s).*@.*"

# RFC 6901 and 6570.
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_WORD = f"(?:[A-Za-z0-9_]|{_ESCAPE})+"
_VARIABLE = rf"{_WORD}(?:\.{_WORD})*(?::[1-9][0-9]{{0,3}}|\*)?"

FORMATS = {
    "date": Format(_DATE, superset=_ANY_DATE),
    "time": Format(_TIME, superset=_ANY_TIME),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", superset=rf"{_ANY_DATE}[Tt\s]{_ANY_TIME}"),
    "duration": Format(
        f"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
        superset="[+-]?P[0-9YMWDTHS.,:eE+-]+",
    ),
    "email": Format(_email("", _host("A-Za-z0-9", "*")), superset=_ANY_EMAIL),
    "idn-email": Format(_email(_UNICODE, _host(f"A-Za-z0-9{_IDN}", "*")), superset=_ANY_EMAIL),
    "hostname": Format(
        _NO_PUNYCODE + _host("A-Za-z0-9", "{0,61}"), max_length=253, superset=_ANY_HOST
    ),
    "idn-hostname": Format(rf"{_IDN_LABEL}(?:\.{_IDN_LABEL})*", max_length=48, superset=_ANY_HOST),
    "ipv4": Format(_IPV4),
    "ipv6": Format(_ipv6()),
    "uri": _uri_format("", relative=False),
    "uri-reference": _uri_format("", relative=True),
    "iri": _uri_format(_UNICODE, relative=False),
    "iri-reference": _uri_format(_UNICODE, relative=True),
    "uri-template": Format(
        rf"(?:[!#$&(-;=?-\[\]_a-z~{_UNICODE}]|{_ESCAPE}"
        rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
        superset=r"(?:[^{}]|\{[^{}]*\})*",
    ),
    "uuid": Format(
        f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        superset=f"(?i:urn:uuid:)?{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-(?:-*{_HEX}){{12}}[-}}]*",
    ),
    "json-pointer": Format(_POINTER),
    "relative-json-pointer": Format(
        f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})", superset=f"[0-9]+(?:[+-][0-9]+)?(?:#|{_POINTER})"
    ),
    "regex": Format(_regex(depth=3), superset="(?s).*"),
}
