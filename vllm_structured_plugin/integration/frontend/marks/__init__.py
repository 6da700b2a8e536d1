"""Reports a shortened output on the routes that would hide it, with one file for each route.

A *mark* is the stop reason `finish_within_budget` or `end_loops`. Chat, completions and tokens pass
it on as it is. Cohere's route cannot set either option, so it reports such an output as cut.
"""
