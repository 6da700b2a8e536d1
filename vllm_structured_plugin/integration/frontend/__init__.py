"""Runs in the process that takes requests: the API server, or the program that holds `LLM`.

`admission` compiles and checks a request, for `routes`, `async_engine` and `inputs` in turn.
`refusals` turns away what a lost feature would leave unenforced. `tool_calls/` makes a constraint
of a request's tools, `beam_search/` constrains beams, and `streams/` and `marks/` edit the output.
Each other file patches or supports one part of vLLM, and its first line says which.
"""
