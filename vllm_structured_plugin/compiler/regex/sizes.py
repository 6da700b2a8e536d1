"""Estimate the size of a parsed regex, without building an automaton."""

from __future__ import annotations

from vllm_structured_plugin.compiler.regex import tree


def unrolled_size(items: tree.Items) -> int:
    """Count the characters, classes and anchors, with every repeat unrolled."""
    size = 0
    for item in items:
        match item:
            case tree.Alternatives():
                size += sum(map(unrolled_size, item.options))
            case tree.Group() | tree.LookAround():
                size += unrolled_size(item.body)
            case tree.Repeat():
                copies = item.min_count + 1 if item.max_count is None else item.max_count
                size += copies * unrolled_size(item.body)
            case _:
                size += 1
    return size


def ranges_of_counts(items: tree.Items) -> int:
    """Estimate how many more states the lower bounds of repeats may cost.

    Short of its lower bound, an ambiguous repeat needs both its lowest and its highest count.
    """
    states = 0
    for item in items:
        match item:
            case tree.Alternatives():
                states += sum(map(ranges_of_counts, item.options))
            case tree.Group():
                states += ranges_of_counts(item.body)
            case tree.Repeat((tree.Dot() | tree.CharacterClass(),)):
                pass
            case tree.Repeat(body, min_count, max_count) if max_count is not None:
                states += min_count**2 * unrolled_size(body)
    return states


def widest_run(items: tree.Items) -> int:
    """Return the greatest difference between the bounds of a repeated class."""
    widths = [0]
    for item in items:
        match item:
            case tree.Repeat((tree.Dot() | tree.CharacterClass(),), min_count, int(max_count)):
                widths.append(max_count - min_count)
            case tree.Alternatives():
                widths += map(widest_run, item.options)
            case tree.Group() | tree.Repeat():
                widths.append(widest_run(item.body))
    return max(widths)


def min_length(items: tree.Items) -> int:
    """Return a lower bound on the length of a match."""
    length = 0
    for item in items:
        match item:
            case tree.Dot() | tree.CharacterClass():
                length += 1
            case tree.Alternatives():
                length += min(map(min_length, item.options), default=0)
            case tree.Group():
                length += min_length(item.body)
            case tree.Repeat():
                length += item.min_count * min_length(item.body)
    return length


def may_be_empty(items: tree.Items) -> bool:
    """Return whether the items match the empty text wherever they stand."""
    for item in items:
        match item:
            case tree.Alternatives(options) if any(map(may_be_empty, options)):
                continue
            case tree.Repeat(min_count=0):
                continue
            case tree.Group(body) | tree.Repeat(body) if may_be_empty(body):
                continue
        return False
    return True
