"""Emit the XML styles in which objects and arrays are elements too, to any depth.

{"days": [1]} is written, without the line ends, as

    cohere_xml                                minimax_m3_xml
    <cofl:value name="days" type="list">      ]<]minimax[>[<days>
    <cofl:value type="json">1</cofl:value>    ]<]minimax[>[<item>1]<]minimax[>[</item>
    </cofl:value>                             ]<]minimax[>[</days>
"""

from __future__ import annotations

import html
from dataclasses import replace
from functools import partial

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.compiler.emit.arguments.xml_arguments import Elements
from vllm_structured_plugin.compiler.emit.arguments.xml_styles import XmlStyle
from vllm_structured_plugin.compiler.schema.plan import forms, pruning
from vllm_structured_plugin.compiler.schema.plan.examples import Examples
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.terms import Number, String, Term, tighter
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program.instructions import Address

_FEW_ITEMS = 256  # an output could use up so many values
_MINIMAX = "]<]minimax[>["
_COHERE_TYPES = {"string": "raw", "object": "dict", "array": "list"}


def _has_fractions(form: Form) -> bool:
    if isinstance(form, forms.Literals):
        return any(text[0] != '"' and not text.lstrip("-").isalnum() for text in form.texts)
    return isinstance(form, Number) and not form.is_integer


class _Tree(Elements):
    """This is an `ArrayNotation` too. An element's contents are a rule, since they may recur."""

    _before_item: str
    _after_item: str
    _item_notation: int

    def item(self, value: Term, then: Address, reserve: int | None = None) -> Address:
        return self._item(self._contents(value), then, reserve)

    def literal_item(
        self, texts: tuple[str, ...], then: Address, reserve: int | None = None
    ) -> Address:
        options = self._literals(forms.Literals(texts), self._asm.done, may_be_string=False)
        return self._item(self._asm.fork(options), then, reserve)

    def _item(self, contents: Address, then: Address, reserve: int | None) -> Address:
        asm = self._asm
        if reserve is None:
            item = asm.call(contents, self._markup(self._after_item, then))
        else:
            closed = asm.call(contents, self._markup(self._after_item, asm.done))
            item = asm.entry(self._item_notation, closed, then, reserve)
        return self._markup(self._before_item, item)

    def _contents(self, value: Term) -> Address:
        return self._writer.rule(("contents", value), partial(self._value, value, self._asm.done))

    def _other(
        self, json_type: str, form: Form, closing: Address, *, may_be_string: bool
    ) -> Address:
        if isinstance(form, forms.ObjectForm):
            rule = self._object(form)
        elif isinstance(form, forms.ListForm | forms.SetForm):
            rule = self._array(form)
        else:
            return super()._other(json_type, form, closing, may_be_string=may_be_string)
        return self._after_key(json_type, self._asm.call(rule, closing))

    def _array(self, form: forms.ListForm | forms.SetForm) -> Address:
        return self._writer.items(self._bounded(form), self)

    def _bounded(self, form: forms.ListForm | forms.SetForm) -> forms.ListForm | forms.SetForm:
        """Limit a set to its number of values, or the markup before an item is a dead end."""
        if isinstance(form, forms.SetForm) or not form.is_set:
            return form
        examples = Examples(self._plan.forms, _FEW_ITEMS)
        shape = form.shape
        for item in {item: None for edges in form.items.edges[-1:] for item, _ in edges}:
            count = len(examples.of(item))
            if count < _FEW_ITEMS:
                max_length = max(count, len(shape.prefix), form.items.distances[0])
                shape = replace(shape, max_length=tighter(shape.max_length, max_length))
        return replace(form, shape=shape)


class Cohere(_Tree):
    _before_item = "<cofl:value "
    _after_item = "</cofl:value>"
    _item_notation = entries.COHERE

    def __init__(self, plan: Plan, json_style: JsonStyle) -> None:
        style = XmlStyle('<cofl:value name="', 'type="{type}">', "</cofl:value>")
        super().__init__(plan, json_style, style)

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        if isinstance(key, str):
            key = html.escape(key, quote=False).replace('"', "&quot;")
        contents = self._asm.call(self._contents(value), self._markup(self._style.closing, then))
        return self._key(key, self._markup('" ', contents), reserve)

    def _after_key(self, json_type: str, value: Address) -> Address:
        return super()._after_key(_COHERE_TYPES.get(json_type, "json"), value)


class MiniMax(_Tree):
    _before_item = f"{_MINIMAX}<item>"
    _after_item = f"{_MINIMAX}</item>"

    def __init__(self, plan: Plan, json_style: JsonStyle) -> None:
        super().__init__(plan, json_style, XmlStyle(_MINIMAX, "", _MINIMAX))

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        closing = self._markup(f"{_MINIMAX}</{key}>", then)
        after_key = self._markup(">", self._asm.call(self._contents(value), closing))
        return self._markup(f"{_MINIMAX}<", self._bare_key(key, after_key, reserve))

    def _other(
        self, json_type: str, form: Form, closing: Address, *, may_be_string: bool
    ) -> Address:
        """Write no white space around a scalar: the parser would keep it, as in a string."""
        return super()._other(json_type, form, closing, may_be_string=True)

    def _array(self, form: forms.ListForm | forms.SetForm) -> Address:
        """Compare items as numbers only if some have fractions: as strings, 1.10 is not 1.1."""
        by_term = self._plan.forms
        sets = [form] if isinstance(form, forms.ListForm) and form.is_set else []
        within = (inner for term in pruning.terms_within(sets, by_term) for inner in by_term[term])
        has_fractions = any(map(_has_fractions, within))
        self._item_notation = entries.MINIMAX if has_fractions else entries.MINIMAX_TEXT
        return super()._array(form)

    def _object(self, form: forms.ObjectForm) -> Address:
        """Write only the named keys, since an element's closing tag repeats its key."""
        if form.last or form.min_properties > len(form.members):
            reason = (
                "needs a key that it does not name, which minimax_m3_xml cannot write. "
                'List that key in "properties".'
            )
            raise RefusalError(Problem("unsupported", reason, ""))
        return self._writer.members(replace(form, extras=()), self)
