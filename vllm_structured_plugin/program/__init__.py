"""The instruction set, and what assembles, interprets and prints its programs."""
