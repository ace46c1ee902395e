"""The helpers of PyTorch's Python functions, any of which a process may have replaced.

Dynamo puts a call of `F.cross_entropy` into its graph, and guards that function alone. Capture then
runs it, with all that it finds in its module and in others.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fulgurite.torch_internals.fingerprints import NotStorable, held_by, is_installed, origin_of

# The name of a module, and then those of attributes.
Path = tuple[str, ...]


def query_about(functions: Iterable[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A call whose result changes if any of their helpers is replaced. Raises `NotStorable`."""
    paths: dict[Path, None] = {}
    waiting, seen = list(functions), set[int]()
    while waiting:
        if type(function := waiting.pop()) is not FunctionType or id(function) in seen:
            continue
        seen.add(id(function))
        if not is_installed(function.__code__.co_filename):
            raise NotStorable(f"PyTorch's own code would call {function.__qualname__}")
        if _is_pytorchs(home := function.__globals__.get("__name__")):
            found = list(_reached((home,), _names_in(function.__code__)))
            paths |= dict.fromkeys(found)
            waiting += (*map(_at, found), *held_by(function))
    return identify, (" ".join(map(":".join, paths)),), {}


def identify(paths: str) -> str:
    found = (tuple(path.split(":")) for path in paths.split())
    return " ".join(_identity(_at(path), path) for path in found)


def _reached(owner: Path, names: Sequence[str]) -> Iterator[Path]:
    """Where code that has these names may look. A name that is missing may be added."""
    for name in names:
        yield (path := (*owner, name))
        x = _at(path)
        home = x.__name__ if isinstance(x, ModuleType) else isinstance(x, type) and x.__module__
        if _is_pytorchs(home):
            yield from _reached(path, [other for other in names if other != name])


def _at(path: Path) -> Any:
    x: Any = sys.modules.get(path[0])
    for name in path[1:]:
        x = getattr(x, "__dict__", {}).get(name)
    return x.__func__ if type(x) in (staticmethod, classmethod) else x


def _identity(x: Any, path: Path) -> str:
    # A package gains a member whenever one of its modules is imported.
    if isinstance(x, ModuleType) and x.__name__.endswith(f".{path[-1]}"):
        return repr(None)
    return origin_of(x)


def _is_pytorchs(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


def _names_in(code: CodeType) -> list[str]:
    inner = (name for x in code.co_consts if type(x) is CodeType for name in _names_in(x))
    return list(dict.fromkeys((*code.co_names, *inner)))
