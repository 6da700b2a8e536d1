"""The options that a compile process needs.

They are apart from `config.Options`, because pydantic would add 0.1 s and 9 MiB to the start of
every compile process. Nothing that such a process imports may import `config`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each field is the option of that name."""

    compile_timeout_s: float
    compile_memory_bytes: int
    max_nesting: int
    max_reference_depth: int
    max_choices: int
    max_expanded_size: int
