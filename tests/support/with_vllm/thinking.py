"""A reasoning parser for the test model, which has no think tokens of its own."""

from vllm.config import ReasoningConfig
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

START, END = "<repo_name>", "<reponame>"
SETTINGS = {"reasoning_parser": "borrowed_tokens", "reasoning_parser_plugin": __file__}


class BorrowedTokens(BaseThinkingReasoningParser):
    """A request reasons only if its prompt has opened the block."""

    start_token, end_token = START, END

    def is_reasoning_end(self, input_ids):
        return self.start_token_id not in input_ids or super().is_reasoning_end(input_ids)

    def extract_reasoning(self, model_output, request):
        reasoning, _, content = model_output.rpartition(END)
        return reasoning or None, content


ReasoningParserManager.register_module(SETTINGS["reasoning_parser"], module=BorrowedTokens)


def allow_budgets(core, parser, monkeypatch, **strings):
    """Give a `Core` the config that vLLM makes for a reasoning parser, and say if it is on."""
    reasoning = ReasoningConfig(reasoning_parser=parser, **strings)
    reasoning.initialize_token_ids(core.config.model_config)
    for config in (core.config, core.front_end_config):
        monkeypatch.setattr(config, "reasoning_config", reasoning)
    return reasoning.enabled
