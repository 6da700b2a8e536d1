"""Holds what front end, core and worker share, since they never import each other.

`selection` keeps each engine's service, whose vocabulary `tokenizers` reads. `submission` starts a
`messages` and `worker_reports` define what crosses between processes. `markers` knows the reasoning
parsers. `metrics`, `request_log` and `near_misses` inform the operator.
"""
