"""Runs vLLM's CUDA wheel, with its GPU model runner, on a machine without a GPU.

It is for the demo and the tests, and is inert unless `environment.prepare` has asked for it. vLLM
then loads `platform`, which names our `worker` and `attention`. The worker runs Triton's kernels in
Triton's interpreter, which `interpreter` speeds up.
"""
