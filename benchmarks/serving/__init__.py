"""A simulated server: vLLM's real scheduler and engine core, and a stand-in for the GPU.

gpu.py       what a step would take on a GPU
worker.py    the stand-in, which keeps that GPU's clock
sampler.py   its sampler and drafter, which play known outputs
traffic.py   the workloads
load.py      keeps a number of requests running on an engine, and counts their tokens
__main__.py  the sweep and its tables
"""
