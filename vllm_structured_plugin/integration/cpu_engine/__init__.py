"""Runs vLLM's CUDA wheel, with its GPU model runner, on a machine without a GPU.

It is for the demo and the tests, and inert unless `environment.prepare` has asked for it.
"""
