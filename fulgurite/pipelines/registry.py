"""The passes that can be named: ours, those of installed packages or defined here, and xDSL's."""

import functools
import importlib.util
import inspect
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from xdsl.passes import ModulePass

from fulgurite import passes
from fulgurite.dialects.text.context import register_dialects_of
from fulgurite.ir.errors import suggest
from fulgurite.pipelines import stock

ENTRY_POINTS = "fulgurite.passes"
BUILT_IN: dict[str, type[ModulePass]] = {
    kind.name: kind for kind in (getattr(passes, name) for name in passes.__all__)
}
ADDED: dict[str, type[ModulePass]] = {}


def register(kind: type[ModulePass]) -> None:
    """A later pass takes the name from an earlier one, so that a notebook cell can run again."""
    if kind.name in BUILT_IN:
        raise ValueError(f"{kind.name!r} is a built-in pass; give yours another name")
    ADDED[kind.name] = kind


def all_passes() -> dict[str, type[ModulePass]]:
    load_installed()
    return BUILT_IN | ADDED


def find_pass(name: str) -> type[ModulePass]:
    if found := BUILT_IN.get(name) or ADDED.get(name) or all_passes().get(name) or stock.find(name):
        return found
    hint = suggest(name, all_passes(), suggest(name, stock.names(), suggest(name, all_passes())))
    raise ValueError(f"there is no pass {name!r}; {hint}")


@functools.cache
def load_installed() -> None:
    """Each entry point names a pass, or a module that defines some."""
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            loaded = entry.load()
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"cannot load {entry.value}, which is listed under {ENTRY_POINTS}: {error}"
            ) from error
        if isinstance(loaded, ModuleType):
            _register_passes_of(loaded)
        elif _is_named_pass(loaded):
            register(loaded)
        else:
            raise ValueError(
                f"{entry.value}, which is listed under {ENTRY_POINTS}, is neither a module nor a "
                "pass with a name; to make a pass of a function, use fulgurite.module_pass"
            )


def load_file(path: Path) -> None:
    """Run a Python file, and register the passes that it defines and the dialects that it holds."""
    spec = importlib.util.spec_from_file_location(f"fulgurite_loaded_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise ValueError(f"cannot load {path}: it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    register_dialects_of(module)
    _register_passes_of(module)


def _register_passes_of(module: ModuleType) -> None:
    for _, kind in inspect.getmembers(module, inspect.isclass):
        if kind.__module__ == module.__name__ and _is_named_pass(kind):
            register(kind)


def _is_named_pass(kind: object) -> TypeGuard[type[ModulePass]]:
    return isinstance(kind, type) and issubclass(kind, ModulePass) and hasattr(kind, "name")
