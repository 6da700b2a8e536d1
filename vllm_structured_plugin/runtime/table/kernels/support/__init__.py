"""Sets numba up to compile and cache the kernels."""
