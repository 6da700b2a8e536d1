"""What is added to each of vLLM's parsers, as a base class that comes before it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from openai.types.responses import ToolChoiceAllowed
from vllm import envs
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import Parser, structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import TokenizerLike
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import Tool as VllmTool
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_structured_plugin.codegen import tag_syntax, tags
from vllm_structured_plugin.errors import RefusalError
from vllm_structured_plugin.integration.frontend.tool_calls import formats, marking
from vllm_structured_plugin.integration.frontend.tool_calls.formats import CallFormat, Format
from vllm_structured_plugin.integration.frontend.tool_calls.marking import Request
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS
from vllm_structured_plugin.marks import Schema

logger = logging.getLogger("vllm.structured_plugin")

_ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}
_LONGEST_GRAMMAR = 8192  # in characters, since it is parsed on the event loop


class EnforcingParser(Parser):
    tool_parser_name: str | None = None
    tool_strict_level: ToolStrictLevel | None
    _streamed: Request | None = None
    _readable: Request | None = None

    def __init__(
        self,
        tokenizer: TokenizerLike,
        tools: list[VllmTool] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        tools = tools and marking.readable(tools, with_types=self._constrains_calls)
        super().__init__(tokenizer, tools, *args, **kwargs)

    @property
    def _constrains_calls(self) -> bool:
        """Whether calls in the model's own notation can follow our reading of the schemas."""
        has_tag = getattr(self.tool_parser_cls, "structural_tag_model", None) is not None
        return has_tag or self.tool_parser_name in (*formats.BY_PARSER, "mistral")

    def adjust_request(self, request: Request) -> Request:
        asked = request.extract_structured_outputs()
        text = getattr(request, "text", None)
        is_limited = isinstance(request.tool_choice, ToolChoiceAllowed)
        tag_model = getattr(self.tool_parser, "structural_tag_model", None)
        with marking.marked_tools(request, self.strict_level, tag_model):
            with ExitStack() as stack:
                if is_mistral_tokenizer(self.model_tokenizer) and not isinstance(
                    request, ResponsesRequest
                ):
                    stack.enter_context(marking.marked_answer(request))
                if is_limited and marking.callable_functions(request):
                    stack.enter_context(self._enforcing_names())
                adjusted = super().adjust_request(request)
            written = adjusted.extract_structured_outputs()
            if self.tool_parser is not None and request.tool_choice != "none":
                self.warn_if_unenforced(request, written)
        if adjusted is not request:
            adjusted.tools, adjusted.tool_choice = request.tools, request.tool_choice
        if isinstance(adjusted, ResponsesRequest) and adjusted.text not in (None, text):
            # vLLM has put the tools' schemas there, and the response would echo their marks.
            adjusted._parser_structured_outputs, adjusted.text = written, text
        if written is None or written == asked:
            return adjusted
        # In place, since parsers keep the constraint in different fields of the request.
        if asked is not None:
            for setting in JSON_SETTINGS:
                setattr(written, setting, getattr(asked, setting))
        if written.grammar is not None:
            _do_not_steer_by_default(adjusted)
        opener = formats.BARE_OPENERS.get(self.tool_parser_name or "")
        if written.structural_tag is not None and opener:
            tag = json.loads(written.structural_tag)
            tag["format"] = formats.excluding(tag["format"], opener)
            written.structural_tag = json.dumps(tag)
        if written.structural_tag is not None and (answer := marking.schema_of(asked)):
            written.structural_tag = marking.with_marked_answer(written.structural_tag, answer)
        return adjusted

    def parse(self, model_output: str, request: Request, *args: object, **kwargs: object) -> object:
        readable = marking.for_parsing(request, with_types=self._constrains_calls)
        return super().parse(model_output, readable, *args, **kwargs)

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> object:
        if request is not self._streamed:  # once for each stream
            self._streamed = request
            self._readable = marking.for_parsing(request, with_types=self._constrains_calls)
        return super().parse_delta(delta_text, delta_token_ids, self._readable, *args, **kwargs)

    @property
    def strict_level(self) -> ToolStrictLevel:
        if self.tool_strict_level is not None:
            return self.tool_strict_level
        return getattr(self.tool_parser, "default_tool_strict_level", ToolStrictLevel.AUTO)

    @contextmanager
    def _enforcing_names(self) -> Iterator[None]:
        """At this level vLLM writes a tag even if no tool is strict."""
        own = self.tool_strict_level
        self.tool_strict_level = max(self.strict_level, ToolStrictLevel.FUNCTION)
        try:
            yield
        finally:
            self.tool_strict_level = own

    def warn_if_unenforced(self, request: Request, written: StructuredOutputsParams | None) -> None:
        """A schema has reached the backend if its mark has."""
        functions = marking.callable_functions(request)
        wanted = [function.parameters for function in functions if function.is_enforced]
        is_demanded = marking.is_call_demanded(request)
        if written is None:
            is_missing = bool(wanted) or (is_demanded and bool(functions))
        else:
            is_missing = bool(wanted) and not _holds_mark(written, wanted[0])
        if is_missing:
            choice = '"required"' if is_demanded else '"auto"'
            if marking.named_tool(request) is not None:
                choice = "a named tool"
            warn_once(
                f'Tool parser "{self.tool_parser_name}" does not enforce the schemas of tools '
                f"when tool_choice is {choice}. Validate the arguments in the client."
            )

    def _apply_structural_tag(self, request: Request) -> Request:
        """vLLM's step of that name, with our tag where it has none."""
        if self.tool_parser is None or not request.tools:
            return request
        calls = self._call_format(request)
        functions = marking.callable_functions(request)
        if marking.is_call_demanded(request):
            is_needed = not self.tool_parser.supports_required_and_named  # else it takes JSON
        else:
            is_needed = request.tool_choice == "auto" and (
                self.strict_level >= ToolStrictLevel.FUNCTION
                or any(f.is_enforced for f in functions)
            )
        if not (calls and functions and is_needed and envs.VLLM_ENFORCE_STRICT_TOOL_CALLING):
            return super()._apply_structural_tag(request)
        tools = {f.name: f.parameters if f.is_enforced else _ANY_ARGUMENTS for f in functions}
        only_one = takes_one_call(request)
        asked = request.extract_structured_outputs()
        if marking.is_call_demanded(request):
            form = formats.demanded(calls, tools, only_one=only_one)
        elif asked and (answer := structured_outputs_to_format(asked)):
            if not _runs_on_table(answer.model_dump()):
                return super()._apply_structural_tag(request)
            call = formats.demanded(calls, tools, only_one=only_one)
            form = {"type": "or", "elements": [call, answer.model_dump()]}
        else:
            form = formats.offered(calls, tools, only_one=only_one)
        set_tag(request, form)
        return request

    def _call_format(self, request: Request) -> CallFormat | None:
        """None too if this checkpoint or request has other markers than the usual ones."""
        name = self.tool_parser_name or ""
        if name == "hy_v3" and self.tool_parser.suffix:
            return None
        if name == "hy_v4" and self.tool_parser._extractor.token_suffix:
            return None
        if name == "k2_horizon" and self.tool_parser._request_tool_format(request) != "xml":
            return None
        return formats.BY_PARSER.get(name)


def takes_one_call(request: Request) -> bool:
    return request.parallel_tool_calls is False or marking.named_tool(request) is not None


def set_tag(request: Request, form: Format) -> None:
    """Make it the request's only constraint."""
    tag = json.dumps({"type": "structural_tag", "format": form})
    request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
    if isinstance(request, ResponsesRequest):
        request.text = None
    else:
        request.response_format = None


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def _runs_on_table(answer: Format) -> bool:
    """If not, the whole tag would go to xgrammar, which knows fewer styles and keywords."""
    try:
        root = tag_syntax.parse({"format": answer})
        size = sum(len(part.fields.get("grammar", "")) for part in root.walk())
        return size <= _LONGEST_GRAMMAR and tags.is_supported(root)
    except (RefusalError, RecursionError, UnicodeEncodeError):  # the backend will say why
        return False


def _do_not_steer_by_default(request: Request) -> None:
    """The client did not ask for this grammar, so the server's default must not refuse it."""
    request.vllm_xargs = {"finish_within_budget": False, **(request.vllm_xargs or {})}


def _holds_mark(constraint: StructuredOutputsParams, schema: Schema) -> bool:
    text = constraint.structural_tag or constraint.grammar or json.dumps(constraint.json)
    spellings = (json.dumps(schema["$comment"], ensure_ascii=flag) for flag in (True, False))
    return any(spelling in text for spelling in spellings)
