"""Reads definitions and imports from source files, without importing them.

The front end checks the features of every process. But importing a worker's modules there could
start CUDA, and importing those of a feature that is not in use would cost time for nothing.

A *target* names a definition, as `module:name` or `module:Class.name`.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from inspect import Parameter
from pathlib import Path

INTEGRATION = "vllm_structured_plugin.integration"

Function = ast.FunctionDef | ast.AsyncFunctionDef


def file_of(module: str) -> Path | None:
    """Return a module's file, or None if it has none or its top-level package is not imported."""
    package, *parts = module.split(".")
    for root in getattr(sys.modules.get(package), "__path__", ()):
        path = Path(root, *parts)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None


@cache
def tree_of(module: str) -> ast.Module:
    """Parse a module. Trees are large, so clear this cache once you have finished reading."""
    file = file_of(module)
    return ast.parse(file.read_bytes() if file else b"")


def is_vllms(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


def vllm_imports(modules: Iterable[str]) -> list[str]:
    """Return the targets that our modules import from vLLM, directly or through each other."""
    targets = {target for module in loaded_with(modules) for target in _imports(module)}
    return sorted(target for target in targets if is_vllms(target.partition(":")[0]))


def loaded_with(modules: Iterable[str]) -> set[str]:
    """Return these modules, and the others in `integration/` that importing them loads."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in found or not module.startswith(INTEGRATION) or not file_of(module):
            continue
        found.add(module)
        waiting.append(module.rpartition(".")[0])
        for target in _imports(module):
            # `from a import b` loads `a`, and `a.b` too if that is a module.
            waiting += [target.partition(":")[0], target.replace(":", ".")]
    return found


@cache
def _imports(module: str) -> list[str]:
    """List the top-level imports only. Another feature's module is imported within a function."""
    statements = [node for node in tree_of(module).body if isinstance(node, ast.ImportFrom)]
    return [f"{node.module}:{alias.name}" for node in statements for alias in node.names]


def definition(target: str) -> ast.AST | None:
    """Follow imports and base classes to the statement that defines a target."""
    module, _, path = target.partition(":")
    name, _, member = path.partition(".")
    if not member:
        found = _top_level(module, name)
        return found[1] if found else None
    for owner in _class_and_bases(module, name):
        for statement in _statements(owner.body):
            if member in _names_bound_by(statement):
                return statement
    return None


def instance_attributes(target: str) -> set[str]:
    """Return the fields that a class declares, and those that its methods set on `self`."""
    module, _, name = target.partition(":")
    names: set[str] = set()
    for owner in _class_and_bases(module, name):
        for statement in owner.body:
            if isinstance(statement, ast.AnnAssign):
                names.update(_names_bound_by(statement))
        for node in ast.walk(owner):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    names.add(node.attr)
    return names


def signature_of(function: Function) -> inspect.Signature:
    """Return what `inspect.signature` would, but with no types, and None for each default."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    parameters = []
    for index, argument in enumerate(positional):
        default = Parameter.empty if index < required else None
        parameters.append(Parameter(argument.arg, Parameter.POSITIONAL_OR_KEYWORD, default=default))
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for argument, expression in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        default = Parameter.empty if expression is None else None
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default))
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    is_bound = "classmethod" in map(ast.unparse, function.decorator_list)
    return inspect.Signature(parameters[1:] if is_bound else parameters)


def _top_level(module: str, name: str) -> tuple[str, ast.AST] | None:
    """Return the module that defines one of this module's names, and the definition."""
    statements = _statements(tree_of(module).body)
    # The last one counts, as it would in Python. Those before it may be overloads.
    bindings = [statement for statement in statements if name in _names_bound_by(statement)]
    if not bindings:
        submodule = f"{module}.{name}"
        return (submodule, tree_of(submodule)) if file_of(submodule) else None
    statement = bindings[-1]
    if isinstance(statement, ast.ImportFrom):
        origin = _origin_of(statement, module)
        if origin != module and origin.partition(".")[0] == module.partition(".")[0]:
            original = next(a.name for a in statement.names if name == (a.asname or a.name))
            return _top_level(origin, original)
    return module, statement


def _origin_of(statement: ast.ImportFrom, module: str) -> str:
    file = file_of(module)
    package = module if file and file.stem == "__init__" else module.rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package)


def _class_and_bases(module: str, name: str) -> Iterator[ast.ClassDef]:
    """Yield a class and its bases, except those from other packages."""
    match _top_level(module, name):
        case (home, ast.ClassDef() as owner):
            yield owner
            for base in owner.bases:
                generic = base.value if isinstance(base, ast.Subscript) else base
                if isinstance(generic, ast.Name) and generic.id != name:
                    yield from _class_and_bases(home, generic.id)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a block's statements, including those under an `if` or a `try`."""
    for statement in body:
        if isinstance(statement, ast.If | ast.Try):
            yield from _statements([*statement.orelse, *statement.body])
        else:
            yield statement


def _names_bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name for alias in statement.names]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
    return []
