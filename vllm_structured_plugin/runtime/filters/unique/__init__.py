"""Keeps the items of a set, and the keys of a map, from repeating.

The mask table knows where these *entries* begin and end, but not what a request has written in
them. So its masks are shared and allow a repeat. This filter takes from one request's row the
tokens after which only a repeat could follow.

That is rare. An entry *collides* only while all of it so far is found in earlier entries, and most
do not after their first token. Only the tokens that keep an entry colliding are tried, and those
that run on into the next. For plain strings, a Bloom filter in the table's kernel shows that most
rows have no such token, and this folder is not asked at all.

    configurations.py  a state with one request's entries, and the transitions between those
    history.py         the configuration that a request's output has reached, with an undo log
    matcher.py         the matcher that keeps such a history
    filter.py          narrows a row, by trying each candidate token
    candidates.py      finds the tokens that are worth trying
    witnesses.py       searches for a text that shows that a token is no dead end
    search_cache.py    remembers what that search has found, for later rows
"""
