"""Keeps one measurement's memory and threads out of the next."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def isolated(function, *arguments, start_method="spawn"):
    """Call it in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()
