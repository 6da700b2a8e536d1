"""Finds a feature's misfits. A check imports nothing and changes nothing.

It looks at the live objects of a module that is loaded, and at the source of any other.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Iterable, Iterator
from inspect import Parameter

from vllm_structured_plugin.integration.compat import imports, source, versions
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.compat.methods import Method, Use
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def misfits(feature: Feature) -> list[str]:
    """Return one sentence for each."""
    found = [
        *of_patch_points(feature.patches),
        *filter(None, map(_method_misfit, feature.methods)),
        *(_missing(target) for target in imports.from_vllm(feature.modules) if not _exists(target)),
        *(misfit for item in feature.attributes.items() for misfit in _attribute_misfits(*item)),
    ]
    return list(dict.fromkeys(found))


def of_patch_points(points: Iterable[PatchPoint]) -> list[str]:
    return list(filter(None, map(_patch_point_misfit, points)))


def signature_of(target: str) -> inspect.Signature | None:
    """Return None if the target is missing, or is no function."""
    if _is_loaded(target):
        function = _live(target)
        if not callable(function):
            return None
        signature = inspect.signature(function)
        is_vllms = imports.is_vllms(getattr(function, "__module__", None) or "")
        passes_on = any(parameter.kind in _VARIADIC for parameter in signature.parameters.values())
        if is_vllms or not passes_on:
            return signature
        # This is another plugin's wrapper, which takes whatever vLLM's own function does.
    declared = source.definition(target)
    return source.signature_of(declared) if isinstance(declared, source.Function) else None


def _patch_point_misfit(point: PatchPoint) -> str | None:
    signature = signature_of(point.target)
    if signature is None:
        return _missing(point.target)
    for name in point.reads.split():
        if name not in signature.parameters and name not in versions.OPTIONAL_PARAMETERS:
            return f"{point.target} has no parameter `{name}`."
    return None


def _method_misfit(method: Method) -> str | None:
    signature = signature_of(method.target)
    if signature is None:
        return _missing(method.target)
    expected = method.parameters.split()
    actual = list(signature.parameters)
    others = list(signature.parameters.values())[len(expected) :]
    are_others_harmless = {
        Use.REPLACED: not others,
        Use.EXTENDED: True,
        Use.CALLED: all(map(_is_optional, others)),
    }[method.use]
    if actual[: len(expected)] == expected and are_others_harmless:
        return None
    return f"{method.target} takes ({', '.join(actual)}), not ({', '.join(expected)})."


def _is_optional(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty or parameter.kind in _VARIADIC


def _attribute_misfits(owner: str, names: str) -> Iterator[str]:
    if not _exists(owner):
        yield _missing(owner)
        return
    absent = [name for name in names.split() if not _exists(f"{owner}.{name}")]
    # There is no instance to ask yet, so the source must tell what one would have.
    of_instances = source.instance_attributes(owner) if absent else set()
    yield from (_missing(f"{owner}.{name}") for name in absent if name not in of_instances)


def _exists(target: str) -> bool:
    if not _is_loaded(target):
        return source.definition(target) is not None
    is_submodule = source.file_of(target.replace(":", ".")) is not None
    return is_submodule or _live(target) is not _ABSENT


_ABSENT = object()


def _live(target: str) -> object:
    module, _, path = target.partition(":")
    try:
        return operator.attrgetter(path)(sys.modules[module])
    except AttributeError:
        return _ABSENT


def _is_loaded(target: str) -> bool:
    return target.partition(":")[0] in sys.modules


def _missing(target: str) -> str:
    return f"{target} is missing."
