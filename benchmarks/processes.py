"""Keeps one measurement's memory and threads out of the next."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def isolated(function, *arguments):
    """Call it in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
