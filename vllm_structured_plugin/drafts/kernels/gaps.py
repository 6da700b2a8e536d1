"""Learns how an output spaces its JSON, and predicts the white space that comes next.

A *spacing* is one integer, whose bytes are the fields below. A *gap* is a run of white space.
"""

from __future__ import annotations

from vllm_structured_plugin.runtime.table.kernels.support.jit import inlined, kernel

# Each field is known by its lowest bit.
_SPACES = 0  # in its low half, the spaces after a colon; above, 1 + those after a comma, if known
_UNIT = 8  # 1 + the width of a level of indentation, or 0 if the output is all on one line
_INDENT = 16  # of the current line
_GAP_WIDTH = 24  # of the current gap, since its last line break
_STATUS = 32
# Each salt has spacings, and so nodes, of its own. What is learnt from one `cache_salt`'s outputs
# therefore never shows in the drafts of another.
_SALT = 40
_SALT_COUNT = 2**23 - 1

# The bits of _STATUS.
_AFTER_BRACKET = 1 << _STATUS
_AFTER_COMMA = 2 << _STATUS
_AFTER_COLON = 4 << _STATUS
_GAP_HAS_LINE_BREAK = 8 << _STATUS
_USES_TABS = 16 << _STATUS
_IS_ASSUMED = 32 << _STATUS  # the first gap is still to come, and _UNIT is an earlier output's
_AFTER_PUNCTUATION = _AFTER_BRACKET | _AFTER_COMMA | _AFTER_COLON
_GAP = 0xFF << _GAP_WIDTH | _GAP_HAS_LINE_BREAK

_MAX_FIELD = 0xFF
_MAX_SPACES = 14
NO_GAP = 0

_SPACE, _TAB, _LINE_FEED, _RETURN = b" \t\n\r"
_BRACE, _BRACKET, _CLOSING_BRACE, _CLOSING_BRACKET, _COMMA, _COLON = b"{[}],:"


def first_of_salt(number: int) -> int:
    """Return what to assume until an output shows the model's own: an indent of two spaces."""
    salt = 1 + number % _SALT_COUNT  # so that no spacing is 0
    return salt << _SALT | (1 + 2) << _UNIT | 1 << _SPACES | _IS_ASSUMED


def at_start(spacing: int) -> int:
    """Return the spacing of a new output that is likely to be spaced as this one."""
    kept = -1 << _SALT | _USES_TABS | _MAX_FIELD << _UNIT | 0xF << _SPACES
    return spacing & kept | _IS_ASSUMED


@inlined
def is_assumed(spacing: int) -> bool:
    return bool(spacing & _IS_ASSUMED)


@inlined
def is_between_values(spacing: int) -> bool:
    return bool(spacing & (_AFTER_PUNCTUATION | _GAP))


@inlined
def is_whitespace(byte: int) -> bool:
    return byte in (_SPACE, _TAB, _LINE_FEED, _RETURN)


@kernel
def after(spacing: int, byte: int, is_syntax: bool) -> int:
    if is_syntax and is_whitespace(byte):
        return _after_whitespace(spacing, byte)
    if is_between_values(spacing):
        spacing = _after_gap(spacing)
    if is_syntax and byte in (_BRACE, _BRACKET):
        return spacing | _AFTER_BRACKET
    if is_syntax and byte == _COMMA:
        return spacing | _AFTER_COMMA
    if is_syntax and byte == _COLON:
        return spacing | _AFTER_COLON
    return spacing


@kernel
def next_in_gap(spacing: int, byte: int) -> int:
    """Return the next of the white space that is still to come before this byte, or NO_GAP."""
    has_line_break, width = _gap_before(spacing, byte)
    is_on_new_line = bool(spacing & _GAP_HAS_LINE_BREAK)
    so_far = _field(spacing, _GAP_WIDTH)
    if has_line_break and not is_on_new_line and so_far == 0:
        return _LINE_FEED
    uses_tabs = is_on_new_line and bool(spacing & _USES_TABS)
    if has_line_break == is_on_new_line and so_far < min(width, _MAX_FIELD):
        return _TAB if uses_tabs else _SPACE
    is_unit_unknown = is_assumed(spacing) or _field(spacing, _UNIT) == 0
    if is_unit_unknown and is_on_new_line and not uses_tabs and so_far % 2 and so_far < _MAX_FIELD:
        return _SPACE  # indents are even, and tokenizers leave the last space to the next token
    return NO_GAP


@inlined
def _gap_before(spacing: int, byte: int) -> tuple[bool, int]:
    """Return whether the whole gap has a line break, and its width after that."""
    after_colon = _field(spacing, _SPACES) & 0xF
    if spacing & _AFTER_COLON:
        return False, after_colon

    unit = _field(spacing, _UNIT) - 1
    is_closing = byte in (_CLOSING_BRACE, _CLOSING_BRACKET)
    if unit < 0 or (is_assumed(spacing) and (is_closing or not spacing & _AFTER_PUNCTUATION)):
        after_comma = (_field(spacing, _SPACES) >> 4) - 1
        if not spacing & _AFTER_COMMA:
            return False, 0
        return False, after_colon if after_comma < 0 else after_comma

    indent = _field(spacing, _INDENT)
    if is_closing:
        is_empty = bool(spacing & _AFTER_PUNCTUATION)
        return not is_empty, 0 if is_empty else max(indent - unit, 0)
    if spacing & _AFTER_COMMA:
        return True, indent
    if spacing & _AFTER_BRACKET:
        return True, indent + unit
    return False, 0


@inlined
def _after_whitespace(spacing: int, byte: int) -> int:
    if byte in (_LINE_FEED, _RETURN):
        return _with_field(spacing, _GAP_WIDTH, 0) | _GAP_HAS_LINE_BREAK
    if spacing & _GAP_HAS_LINE_BREAK:
        spacing = spacing | _USES_TABS if byte == _TAB else spacing & ~_USES_TABS
    return _with_field(spacing, _GAP_WIDTH, _field(spacing, _GAP_WIDTH) + 1)


@inlined
def _after_gap(spacing: int) -> int:
    """Learn from a gap that has just ended."""
    following = spacing & ~(_AFTER_PUNCTUATION | _GAP)
    if is_assumed(spacing):
        if not spacing & _AFTER_PUNCTUATION:  # nothing has been opened yet
            return following
        following = _with_field(following & ~_IS_ASSUMED, _UNIT, 0)

    width = _field(spacing, _GAP_WIDTH)
    spaces = _field(spacing, _SPACES)
    if spacing & _GAP_HAS_LINE_BREAK:
        if _field(following, _UNIT) == 0:
            following = _with_field(following, _UNIT, 1 + width)
        return _with_field(following, _INDENT, width)
    if spacing & _AFTER_COLON:
        return _with_field(following, _SPACES, spaces & 0xF0 | min(width, _MAX_SPACES))
    if spacing & _AFTER_COMMA:
        return _with_field(following, _SPACES, spaces & 0xF | (1 + min(width, _MAX_SPACES)) << 4)
    return following


@inlined
def _field(spacing: int, field: int) -> int:
    return spacing >> field & _MAX_FIELD


@inlined
def _with_field(spacing: int, field: int, value: int) -> int:
    return spacing & ~(_MAX_FIELD << field) | min(value, _MAX_FIELD) << field
