"""MaskBench's cold measure, in which each schema is met once.

contenders.py   what is measured: vLLM's backends, and libraries through their own APIs
timing.py       times one request
isolation.py    runs a contender in a process of its own
summary.py      turns the timings into a table
"""
