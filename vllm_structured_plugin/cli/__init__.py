"""The `vllm-structured` command. For `check`, what is given passes through these files:

main, settings   the arguments, and the server's settings among them
sources          files, folders and logs; `kinds` says what one holds, and `files` reads it
inputs, tools    the constraints within a document, each as a `found.Found`
check            compiles them, and has `trace` follow a text through each
results          the results and their totals, which `text_report` and `json_report` print

`doctor` and `demo` are one file each.
"""
