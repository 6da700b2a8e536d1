"""Constraints that take a particular way through the compiler."""

# A schema whose "pattern" cannot be enforced.
DOUBLED = {"pattern": r"(.)\1"}


def for_llguidance(lark):
    """The same Lark grammar, with one of llguidance's own additions, so that it runs there."""
    return f"{lark}\n%llguidance {{}}"
