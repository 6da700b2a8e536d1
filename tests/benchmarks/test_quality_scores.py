"""The measures of `benchmarks.quality`, on cases that are worked out by hand."""

import pytest

from benchmarks.quality_scores import accuracy_of_best, auroc

JUDGED = [(0.9, True), (0.8, False), (0.7, True), (0.2, True), (0.2, False)]


def test_auroc_counts_a_tie_as_half():
    assert auroc(JUDGED) == pytest.approx((2 + 1 + 0.5) / 6)


def test_fields_that_tie_at_the_cut_count_alike():
    assert accuracy_of_best(JUDGED, 0.8) == pytest.approx(2.5 / 4)
    assert accuracy_of_best(JUDGED, 0.6) == pytest.approx(2 / 3)
