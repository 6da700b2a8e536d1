"""What a parsed regex shows of its size, without an automaton."""

from __future__ import annotations

from vllm_structured_plugin.compiler.regex import tree


def written_out(items: tree.Items) -> int:
    """How many characters, classes and anchors it has, with its repeats written out."""
    size = 0
    for item in items:
        match item:
            case tree.Alternatives():
                size += sum(map(written_out, item.options))
            case tree.Group() | tree.LookAround():
                size += written_out(item.body)
            case tree.Repeat():
                copies = item.least + 1 if item.most is None else item.most
                size += copies * written_out(item.body)
            case _:
                size += 1
    return size


def ranges_of_counts(items: tree.Items) -> int:
    """About how many more states lower bounds may cost.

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
            case tree.Repeat(body, least, most) if most is not None:
                states += least**2 * written_out(body)
    return states


def widest_run(items: tree.Items) -> int:
    """The greatest difference between the bounds of a repeated class."""
    widths = [0]
    for item in items:
        match item:
            case tree.Repeat((tree.Dot() | tree.CharacterClass(),), least, int(most)):
                widths.append(most - least)
            case tree.Alternatives():
                widths += map(widest_run, item.options)
            case tree.Group() | tree.Repeat():
                widths.append(widest_run(item.body))
    return max(widths)


def shortest(items: tree.Items) -> int:
    """No match has fewer characters."""
    length = 0
    for item in items:
        match item:
            case tree.Dot() | tree.CharacterClass():
                length += 1
            case tree.Alternatives():
                length += min(map(shortest, item.options), default=0)
            case tree.Group():
                length += shortest(item.body)
            case tree.Repeat():
                length += item.least * shortest(item.body)
    return length


def may_be_empty(items: tree.Items) -> bool:
    """Whether it matches the empty text wherever it stands."""
    return all(map(_item_may_be_empty, items))


def _item_may_be_empty(item: tree.Item) -> bool:
    match item:
        case tree.Alternatives():
            return any(map(may_be_empty, item.options))
        case tree.Group():
            return may_be_empty(item.body)
        case tree.Repeat():
            return item.least == 0 or may_be_empty(item.body)
    return False
