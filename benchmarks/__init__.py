"""Benchmarks. docs/benchmarks.md says what each measures, and has the figures."""
