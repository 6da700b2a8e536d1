"""Offers the backend in every process of vLLM, and starts it where it is selected.

`backend_name` and `triggers` are installed under any backend. Once ours is selected, `processes`
installs the features that are in use. `draft_method` and `guided_drafts` check the settings for
speculative decoding, and `diagnosis` serves `vllm-structured doctor`.
"""
