"""Keeps masks on the sampler's device, and applies them to the logits there.

This folder imports only torch, Triton and numpy, so it runs on a GPU machine that has no vLLM.

    records.py  defines how a mask is stored, and what its id is
    step.py     defines what the engine core sends the workers in each step
    plain.py    is the reference implementation, in plain numpy and torch
    kernel.py   holds the Triton kernel
    table.py    holds one rank's table of masks
    check.py    compares the kernel with the reference at start-up
    rows.py     copies logits aside before they are masked
    drafting/   makes drafts that follow the grammar

The engine core uses only the first two, which need no torch.
"""
