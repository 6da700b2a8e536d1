"""Compiles constraints safely. A constraint passes through these files, in this order:

compiler  shares one compile among all who ask, and caches the result
sandbox   has it translated, and tries again with less if that fails
pool      decides when a job runs (`lanes`), and on which compile process (`handle`)
process   the compile process itself, with its caps on time and memory
route     in that process: picks the mask table or a grammar library, and translates for it
"""
