"""Gets tools' schemas to the backend, and keeps clients' schemas away from xgrammar on the way.

In vLLM, a tool parser turns a request's tools into a constraint, and later reads the calls out of
the output. `patches` gives every parser one of our classes as a base:

- `parser` holds that base. `tagging`, `cohere` and `beam` extend it.
- `marking` marks the tools' schemas, so that the compiler knows them inside the constraint.
- `formats` says how models write calls, and `checkpoints` picks among a parser's formats.
- `call_tags` writes the tag where vLLM has none, and the one that forbids calls.
- `harmony` amends the tag of gpt-oss.
- `reading` and `arguments` read the calls of our tag where vLLM's parser would lose some.
- `readable` makes a parser read an argument as the type that the constraint gave it. `unions`
  does so for one that may be a string or something else.
- `dots`, `hy_v3` and `kimi` patch one parser each, and are loaded only when it is chosen.
- `unenforced` refuses the request, or warns the operator, if the schemas are not in the constraint.
- `requests` reads the requests of the chat API and of the Responses API alike.
"""
