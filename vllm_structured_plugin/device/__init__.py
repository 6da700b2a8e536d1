"""Keeps masks on the sampler's device, and applies them to the logits there.

This folder imports only torch, Triton and numpy, so it runs on a GPU machine that has no vLLM.

    records.py  how a mask is stored, and what its id is
    step.py     what the engine core sends the workers in each step
    plain.py    the same results in plain numpy and torch, to judge the rest by
    kernel.py   the Triton kernel
    staging.py  the copy of a step's arrays to the device
    table.py    one rank's table of masks
    check.py    the check at start-up
    drafting/   drafts that follow the grammar

The engine core uses only the first two, which need no torch.
"""
