"""JSON Schema in; out, a plan of exactly its valid instances, or a refusal."""
