"""Counts what a property test has exercised, so that it fails if its examples go hollow."""

from collections import Counter

from hypothesis import settings

from tests.support.seeds import seeded

_MIN_EXAMPLES_FOR_RATES = 100  # `make quick` makes fewer


class Yield(Counter):
    """How often each thing was seen. A test notes "example" once for each of its examples."""

    def note(self, *names):
        self.update(names)

    def require(self, floors):
        """Each name must have been seen at least this often, for each example."""
        assert self["example"], "there were no examples"
        if self["example"] < _MIN_EXAMPLES_FOR_RATES:
            return
        rates = {name: self[name] / self["example"] for name in floors}
        too_rare = {name: rate for name, rate in rates.items() if rate < floors[name]}
        assert not too_rare, f"too rare: {too_rare}. All counts: {dict(self)}"


def seeded_generators(times=1):
    """One for each example. There are that many times as many as Hypothesis makes."""
    return map(seeded, range(times * settings().max_examples))
