"""The work limit: how much one request may cost in a step, and what its client is told past it."""

# Work is counted, not timed, so that every rank of an engine comes to the same result.
# So a millisecond is nominal: how long its fuel takes depends on the machine and the kind of work.
FUEL_PER_MS = 60_000
# A request's first masks may be slow: together, they may take this many times the work limit.
FORGIVEN_OVERRUNS = 15

TOO_COMPLEX = (
    "The constraint took too much work for one token. It may be ambiguous: remove alternatives "
    'that match the same text, or raise the server option "mask_budget_ms".'
)
TOO_LARGE = 'The constraint does not fit the mask table. Raise the server option "cache_bytes".'
