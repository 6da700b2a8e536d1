"""The work limit, which bounds what one request may cost in a step, and the errors at a limit."""

# Work is counted, not timed, so that every rank of an engine comes to the same result.
# So a millisecond is nominal: how long its fuel takes depends on the machine and the kind of work.
FUEL_PER_MS = 60_000

# A request's first masks may be slow: together, they may take this many times the work limit.
OVERRUN_ALLOWANCE = 15

TOO_COMPLEX = (
    "The constraint took too much work for one token. It may be ambiguous: remove alternatives "
    'that match the same text, or raise the server option "mask_budget_ms".'
)
TOO_CROWDED = (
    "The constraint took too much work for each token, and so did many others at the same time. "
    'Send fewer such requests at once, or raise the server option "mask_budget_ms".'
)
TOO_LARGE = 'The constraint does not fit the mask table. Raise the server option "cache_bytes".'


class TableFullError(Exception):
    """The caller must clear the table, and try again."""


class TooComplexError(Exception):
    """The work limit or a fixed size was exceeded. What the table holds is still valid."""
