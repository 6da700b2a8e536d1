"""The samples of one request share one work limit, or `n` would multiply how long a step waits."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from vllm_structured_plugin.libraries.interface import Credit

_numbers = itertools.count(1)


@dataclass
class Family:
    number: int = field(default_factory=lambda: next(_numbers))  # for the mask table
    credit: Credit = field(default_factory=Credit)  # for a grammar library
