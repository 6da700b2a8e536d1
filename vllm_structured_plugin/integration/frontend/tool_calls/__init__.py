"""Gets tools' schemas to the backend, and keeps clients' schemas away from xgrammar on the way.

In vLLM, a tool parser turns a request's tools into a constraint, and later reads the calls out of
the output. `patches` gives every parser one of our classes as a base:

- `parser` holds that base. `cohere` and `beam` hold those of two parsers that differ.
- `marking` marks the tools' schemas, so that the compiler knows them inside the constraint.
- `formats` says how models write calls where vLLM has no tag, and `call_tags` writes the tag.
- `readable` makes a parser read an argument as the type that the constraint gave it.
- `dots`, `hy_v3` and `kimi` patch one parser each, and are loaded only when it is chosen.
- `unenforced` warns the operator if the schemas have not reached the constraint.
- `requests` reads the requests of the chat API and of the Responses API alike.
"""
