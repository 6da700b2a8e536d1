"""Finds where vLLM is not as a feature expects. A check imports nothing and changes nothing.

It looks at the live objects of a module that is loaded, and at the source of any other.
"""

from __future__ import annotations

import inspect
import operator
import sys
from inspect import Parameter

from vllm_structured_plugin.integration.compat import source, versions
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.compat.methods import Method, Use
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ABSENT = object()


def incompatibilities(feature: Feature) -> list[str]:
    """Return one sentence for each part of vLLM that is not as the feature expects."""
    found = [*map(of_patch_point, feature.patches), *map(_of_method, feature.methods)]
    found += [_missing(name) for name in source.vllm_imports(feature.modules) if not _exists(name)]
    for owner, names in feature.attributes.items():
        found += _of_attributes(owner, names)
    return list(dict.fromkeys(filter(None, found)))


def signature_of(target: str) -> inspect.Signature | None:
    """Return the target's signature, or None if it is missing or is not a function."""
    if _is_loaded(target):
        function = _live(target)
        if not callable(function):
            return None
        signature = inspect.signature(function)
        is_vllms = source.is_vllms(getattr(function, "__module__", None) or "")
        passes_on = any(parameter.kind in _VARIADIC for parameter in signature.parameters.values())
        if is_vllms or not passes_on:
            return signature
        # This is another plugin's wrapper, which takes whatever vLLM's own function does.
    declared = source.definition(target)
    return source.signature_of(declared) if isinstance(declared, source.Function) else None


def of_patch_point(point: PatchPoint) -> str | None:
    signature = signature_of(point.target)
    if signature is None:
        return _missing(point.target)
    for name in point.reads.split():
        if name not in signature.parameters and name not in versions.OPTIONAL_PARAMETERS:
            return f"{point.target} has no parameter `{name}`."
    return None


def _of_method(method: Method) -> str | None:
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


def _of_attributes(owner: str, names: str) -> list[str]:
    if not _exists(owner):
        return [_missing(owner)]
    absent = [name for name in names.split() if not _exists(f"{owner}.{name}")]
    # There is no instance to ask yet, so the source must tell what one would have.
    of_instances = source.instance_attributes(owner) if absent else set()
    return [_missing(f"{owner}.{name}") for name in absent if name not in of_instances]


def _exists(target: str) -> bool:
    if not _is_loaded(target):
        return source.definition(target) is not None
    is_submodule = source.file_of(target.replace(":", ".")) is not None
    return is_submodule or _live(target) is not _ABSENT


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
