"""Implements the `vllm-structured` command. The input of `check` passes through these files:

main, settings   parse the arguments, and the server's settings among them
sources          walks files, folders and logs; `kinds` says what one holds, and `files` reads it
inputs, tools    find the constraints within a document, each as a `found.Found`
check            compiles them, and has `trace` follow a text through each
results          holds the results and their totals, which `text_report` and `json_report` print

`audit/` reads the same sources. `doctor` and `demo` are one file each, and `terminal` serves all.
"""
