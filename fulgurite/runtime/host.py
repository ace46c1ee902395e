"""Defines the functions of host code from their source."""

import builtins
import itertools
import linecache
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

from fulgurite.runtime.later import made, recipe_of, remakeable
from fulgurite.runtime.scalars import NAMESPACE

_serial = itertools.count()


def define(
    name: str,
    parameters: Iterable[str],
    symbols: Iterable[str],
    body: Iterable[str],
    scope: Mapping[str, Any],
) -> Any:
    """`name(symbols, *parameters)`. Its body sees `scope`, and a variable for each of `symbols`."""
    head = f"def {name}({', '.join(('symbols', *parameters))}):"
    unpacked = [f"{symbol} = symbols[{symbol!r}]" for symbol in sorted(symbols)]
    source = "\n    ".join((head, *unpacked, *body)) + "\n"
    defined: dict[str, Any] = {}
    exec(source, defined)
    return _function(source, defined[name].__code__, defined[name].__defaults__, dict(scope))


@remakeable
def _function(source: str, code: CodeType, defaults: Any, scope: Mapping[str, Any]) -> Any:
    """The code is stored with the source, since Python takes long to compile that of a model."""
    namespace = NAMESPACE | {name: made(x) for name, x in scope.items()}
    namespace["__builtins__"] = builtins  # An op that imports from C++ looks for it there.
    filename = f"<fulgurite {code.co_name} {next(_serial)}>"
    function = FunctionType(code.replace(co_filename=filename), namespace, argdefs=defaults)
    if code.co_name in code.co_names:
        namespace.setdefault(code.co_name, function)
    # With a modification time of None, the entry stays for tracebacks.
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def source_of(function: Any) -> str:
    recipe = recipe_of(function)
    assert recipe is not None
    return recipe[1][0]
