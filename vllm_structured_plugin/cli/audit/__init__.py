"""Implements `vllm-structured audit`, whose manual is docs/confidence.md.

command    runs the steps below
traffic    reads the requests, and picks the sample
bodies     turns each into a greedy request with logprobs; `conversations` translates other APIs
server     sends it
replay     scores the reply, and asks what the model would have gone on to write
findings   sums the fields up by schema, which `report` prints
"""
