"""A regex's parse tree is built by `syntax`, so that no other file needs the internals of `re`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.compiler.regex import charset


@dataclass(frozen=True)
class Dot:
    pass


class Category(NamedTuple):
    """A category is \\d, \\s or \\w, or if it is negated \\D, \\S or \\W."""

    letter: str  # in lower case
    is_negated: bool


class CharacterClass(NamedTuple):
    """A class is what stands between [ and ]. A literal character is a class of one."""

    ranges: tuple[tuple[int, int], ...]
    categories: tuple[Category, ...] = ()
    is_negated: bool = False


@dataclass(frozen=True)
class Alternatives:
    options: tuple[Items, ...]


@dataclass(frozen=True)
class Group:
    body: Items
    flags_on: int  # as in (?i:...)
    flags_off: int  # as in (?-i:...)


@dataclass(frozen=True)
class Repeat:
    body: Items
    min_count: int
    max_count: int | None
    is_lazy: bool = False  # which matters only to a lexer


@dataclass(frozen=True)
class LookAround:
    body: Items
    is_ahead: bool
    wanted: bool  # False if the body must not match


@dataclass(frozen=True)
class Start:
    """This is ^, or with `of_text` \\A, which the MULTILINE flag does not affect."""

    of_text: bool = False


@dataclass(frozen=True)
class End:
    """This is $, or with `of_text` \\Z, which the MULTILINE flag does not affect."""

    of_text: bool = False


@dataclass(frozen=True)
class WordBoundary:
    wanted: bool  # False for \B


@dataclass(frozen=True)
class Unsupported:
    what: str  # as a refusal names it


Item: TypeAlias = (
    Dot
    | CharacterClass
    | Alternatives
    | Group
    | Repeat
    | LookAround
    | Start
    | End
    | WordBoundary
    | Unsupported
)
Items: TypeAlias = tuple[Item, ...]  # one after the other

ANY_TEXT = Repeat((CharacterClass(charset.ANY),), 0, None)


class Regex(NamedTuple):
    items: Items
    flags: int  # those of `re` that hold for the whole pattern
