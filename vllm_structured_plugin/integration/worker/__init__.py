"""Runs in vLLM's workers, beside the model, and connects them to the code in `device/`.

`runner` patches the model runner. It has `masks` add the table of masks, and `speculator` or
`guiding` take the draft automaton. `sizes` and `drafts` read what those need to know of the model.
`logprobs` scores the logits as they were before the masks.
"""
