"""The seed of the property tests. It is fixed, unless the variable SEED gives another."""

import os
import random

SEED = int(os.environ.get("SEED", 0))


def seeded(number=0):
    """Return a generator that depends only on the number and on SEED."""
    return random.Random(f"{SEED} {number}" if SEED else number)
