"""Inspecting the code of a user's method, to find misspelt hooks and to notice when the code changes."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from inspect import getclosurevars, isclass, isfunction, ismodule, unwrap
from types import CodeType
from typing import Any

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_objects(member: Any) -> Iterator[CodeType]:
    """Yield the code object of a function, method or property, and those of the functions nested in it."""
    code = member if isinstance(member, CodeType) else getattr(_function_of(member), "__code__", None)
    if code:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from code_objects(constant)


def code_digest(kind: type) -> str:
    """Return a digest of a class's code, and of the user's functions and constants that the code refers to."""
    seen: list[Any] = []

    def is_users(module: str) -> bool:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        library = module.partition(".")[0] in ("jaxprompt", *sys.stdlib_module_names) or file.startswith(
            _LIBRARY_FOLDERS
        )
        return module == kind.__module__ or not library

    def contents(value: Any) -> Any:
        value = _function_of(value)
        if isinstance(value, str | bytes | int | float | None):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, tuple | list | dict):
            return list(map(contents, value.items() if isinstance(value, dict) else value))
        if not (isclass(value) or isfunction(value)):
            return value.tolist() if hasattr(value, "tolist") else None
        if value in seen or not is_users(value.__module__ or ""):
            return value.__name__
        seen.append(value)
        if isclass(value):
            members = [item for item in vars(value).items() if item[0] == "__call__" or not item[0].startswith("__")]
            return contents([members, value.__bases__])
        codes = [(code.co_code, code.co_names, code.co_consts) for code in code_objects(value)]
        names = [name for _, names, _ in codes for name in names]
        named = [value.__globals__.get(name) for name in names]
        named += [
            vars(module).get(name)
            for module in named
            if ismodule(module) and is_users(module.__name__)
            for name in names
        ]
        return contents([codes, named, getclosurevars(value).nonlocals, value.__defaults__, value.__kwdefaults__])

    return hashlib.sha256(repr(contents(kind)).encode()).hexdigest()[:16]


def _function_of(member: Any) -> Any:
    inner = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return unwrap(inner) if callable(inner) else inner
