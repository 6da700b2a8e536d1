"""The grammar libraries, llguidance and xgrammar, for what is not compiled to a program."""
