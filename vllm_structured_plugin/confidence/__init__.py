"""Reads from a reply's logprobs how sure the model was of each value. See docs/confidence.md.

replies.py   reads the tokens and the answers of a reply, whichever API gave it
spans.py     parses JSON, and keeps where each value stands in the text
locate.py    finds an answer's values in the text of the tokens
scores.py    compares each token of a value with its alternatives
allowed.py   tells by a schema whether an alternative was forbidden, or just not sampled
"""
