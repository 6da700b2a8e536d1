"""Tells by a schema whether an alternative was forbidden, or just not sampled."""

from __future__ import annotations

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.request import JsonSettings, read_constraint
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import translate
from vllm_structured_plugin.confidence.spans import Span
from vllm_structured_plugin.program.interpreter import Interpreter, State
from vllm_structured_plugin.program.program import Program

# The request's options are not known, so an answer that the default reading rejects is read anew.
_READINGS = (Options(), Options(schema_reading="literal", any_key_order=True))


class SchemaTrace:
    """This follows the answer's text through the schema's program."""

    def __init__(self, schema: object, answer: Span, text: str) -> None:
        """Raises RefusalError for the schema, or OptionError if the answer does not fit it."""
        if answer.form == "text":
            raise OptionError("A schema can be given only for an answer that is written in JSON.")
        self._start = answer.start
        self._text = text
        for options in _READINGS:
            self._interpreter = Interpreter(_compile(schema, options))
            self._states = [self._interpreter.start]  # before each character
            for character in text[answer.start : answer.end]:
                self._states.append(self._after(self._states[-1], character))
            if self._states[-1]:
                return
        raise OptionError("The answer does not fit the schema.")

    def allows(self, position: int, other: str) -> bool:
        """Return whether the answer could have gone on with this text at that position."""
        if position < self._start:
            other = other.removeprefix(self._text[position : self._start])
        state = self._states[max(position - self._start, 0)]
        for character in other:
            state = self._after(state, character)
            if state == {None}:
                break  # the answer is over, and a tool call's syntax may follow
        return bool(state)

    def _after(self, state: State, text: str) -> State:
        for byte in text.encode(errors="replace"):
            state = self._interpreter.step(state, byte)
        return state


def _compile(schema: object, options: Options) -> Program:
    relaxed = options.model_copy(update={"on_unsupported": "relax"})
    constraint = read_constraint("json", schema, relaxed, JsonSettings()).dropping_repeats()
    program = translate(constraint, options.compile_limits, Vocabulary.of_bytes()).target
    assert isinstance(program, Program), "every schema runs on the mask table"
    return program
