"""llguidance and xgrammar behind one interface, for what is not compiled to a program."""
