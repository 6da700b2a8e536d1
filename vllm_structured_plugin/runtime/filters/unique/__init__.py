"""Keeps the items of a set, and the keys of a map, from repeating.

The mask table knows where these *entries* begin and end (see `program/instructions.py`), but not
what a request has written in them. So its masks are shared and allow a repeat, and this folder
takes from one request's row the tokens after which only a repeat could follow.

That is rare. An entry is *at risk* only while all of it so far is found in earlier entries, and
most are not after their first token. Only the tokens that keep an entry at risk are tried, and
those that run on into the next. For plain strings, a kernel shows that most rows have no such
token, and this folder is not asked at all: see `table/kernels/tally.py`.

    seen.py       the entries that a scope has had
    views.py      the scopes and entries that a state is in
    places.py     a state, with what one request has written; and the place after a token
    branches.py   the vocabulary, as tries that Python can walk
    escapes.py    the search for a way out of every risk
    findings.py   what that search has found, for later rows
    suspects.py   which tokens are worth trying
    watcher.py    tries them, and so narrows a row
    ledger.py     a request's part of its place, and how to roll it back
"""
