"""Compares our masks with xgrammar's, on the vocabulary of single bytes."""

import numpy as np
import xgrammar

from harness.text import END, allowed, mask

# The stop token spells nothing: xgrammar would also allow it wherever its text fits.
_TOKENS = [*(bytes([byte]) for byte in range(END)), b""]
COMPILER = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo(_TOKENS, stop_token_ids=[END]), max_threads=1, cache_enabled=False
)


def walk_together(language, compiled, alphabet, rng, longest):
    """Make a random output of the alphabet's bytes, requiring equal masks before each token.

    Equal masks prove both directions: we allow nothing invalid, and all that is valid.
    Returns the output, or None if it ran too long.
    """
    compared = {*alphabet.encode(), END}
    matcher = language.matcher()
    judge = xgrammar.GrammarMatcher(compiled)
    output = b""
    for _ in range(longest):
        ours = compared.intersection(allowed(mask(matcher)))
        theirs = compared.intersection(_allowed_by(judge))
        assert ours == theirs, (
            f"after {output}, only we allow {_spelled(ours - theirs)}, "
            f"and only xgrammar allows {_spelled(theirs - ours)}"
        )
        token = _choose(sorted(ours), rng)
        if token == END:
            return output
        assert matcher.accept([token])
        assert judge.accept_token(token)
        output += bytes([token])
    return None


def _choose(candidates, rng):
    """Seldom the end, since a short output meets little of its constraint."""
    others = [token for token in candidates if token != END]
    if END in candidates and (not others or rng.random() < 0.1):
        return END
    return rng.choice(others)


def _allowed_by(judge):
    rows = np.zeros(xgrammar.get_bitmask_shape(1, len(_TOKENS)), np.int32)
    judge.fill_next_token_bitmask(rows)
    return allowed(rows[0])


def _spelled(tokens):
    return [_TOKENS[token] or "the end" for token in sorted(tokens)]
