"""Spells JSON Pointers."""


def pointer_step(key: str | int) -> str:
    """Return the part of a pointer that leads to this key or index."""
    return "/" + str(key).replace("~", "~0").replace("/", "~1")
