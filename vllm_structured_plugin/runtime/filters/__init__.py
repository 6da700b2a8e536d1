"""Narrows the shared masks for one request, where its state alone does not say what may come.

`chain.py` has the one loop that runs filters over a request's drafts. They run in this order:
unique items (`unique/`), reasoning and its budget (both in `integration/core/`), sets that have to
close (`dropping/closing.py`), loops (`loops/`), and the sampler's bans (`bans.py`).
"""
