"""How well a score tells wrong fields from right ones, for `benchmarks.quality`.

Each takes pairs of a score and whether the field is right. A higher score means more confidence.
"""

import numpy as np


def auroc(judged):
    """The chance that a right field scores above a wrong one. A tie counts as half."""
    right = np.array([score for score, is_right in judged if is_right])[:, None]
    wrong = np.array([score for score, is_right in judged if not is_right])
    if not right.size or not wrong.size:
        return float("nan")
    return float(np.mean((right > wrong) + 0.5 * (right == wrong)))


def accuracy_of_best(judged, share):
    """The accuracy on that share of the fields. Those that tie at the cut count alike."""
    scores, are_right = map(np.array, zip(*judged, strict=True))
    kept = round(share * len(scores))
    cut = np.sort(scores)[-kept]
    above = are_right[scores > cut]
    return float((above.sum() + (kept - len(above)) * are_right[scores == cut].mean()) / kept)
