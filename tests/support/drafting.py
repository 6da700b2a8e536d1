"""Speculation for known outputs, with the plain walker in place of the device."""

from vllm_structured_plugin.device.drafting.plain import PlainWalker
from vllm_structured_plugin.device.drafting.walker import spell

MAX_MATCH_LENGTH = 5


def look_up(tokens, width):
    """As vLLM's n-gram kernels do. Gives the drafts, and whether there was a match."""
    padding = tokens[-1:] * width
    for length in range(MAX_MATCH_LENGTH, 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] + padding)[:width], True
    return padding, False


def plain_walker(vocabulary):
    return PlainWalker(spell(vocabulary.pieces, vocabulary.special))


def produced(drafts, to_come):
    """The tokens of one step: the drafts before the first wrong one, and one token more."""
    count = 0
    while count < min(len(drafts), len(to_come) - 1) and drafts[count] == to_come[count]:
        count += 1
    return to_come[: count + 1]
