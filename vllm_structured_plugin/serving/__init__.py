"""Compiles constraints safely. A constraint passes through these files, in this order:

compiler  shares one compile among all who ask, on its thread (`background`), or has it cached
sandbox   has it translated, and tries again with less if that fails
pool      decides when a job runs (`lanes`), and what becomes of one that is slow
fleet     decides on which compile process (`affinity`, `handle`, `protocol`)
process   the compile process itself, with its caps on time and memory
route     in that process: picks the mask table or a grammar library, and translates for it
brevity   in that process: cuts the problems short
parcel    carries the result from the front end to an engine
"""
