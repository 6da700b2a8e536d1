"""The `lark` package as the judge of a text."""

import lark


def parses(judge, text):
    try:
        judge.parse(text)
    except lark.LarkError:
        return False
    return True
