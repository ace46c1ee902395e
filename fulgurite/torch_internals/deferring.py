"""Puts off importing Dynamo, in a process that uses fake tensors but is not expected to trace.

Fake tensors need Dynamo's configuration, and so the package, which imports all the rest.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

_NAME = f"{torch.__name__}._dynamo"


class FilesOfTorch:
    """What a `ShapeEnv` passes over as it looks for the line that has made a symbol or a guard.

    To list a few such files, it would import all of Dynamo and AOTAutograd.
    """

    def __contains__(self, file: str) -> bool:
        return file.startswith((f"{torch.__path__[0]}{os.sep}", "<string>"))


def defer_dynamo() -> None:
    """The package runs its `__init__` once any other member or module of it is asked for."""
    if _NAME in sys.modules:
        return
    symbolic_shapes.uninteresting_files = FilesOfTorch  # pyright: ignore
    # Even for a log that is off, each new symbol formats the stack, which imports Inductor.
    symbolic_shapes.trace_structured = lambda *_, **__: None  # pyright: ignore
    spec: Any = importlib.util.find_spec(_NAME)
    package = sys.modules[_NAME] = torch._dynamo = importlib.util.module_from_spec(spec)
    members = vars(package)
    # Until then there is no tracer to hide a function from.
    members["disable"] = lambda function=None, *_, **__: function or (lambda later: later)
    importlib.import_module("torch.fx.experimental.validator")  # Each `ShapeEnv` does.
    # PyTorch's imports have cycles, so the rest has to start at the import where it would have.
    early = [x for x in sys.modules if x.startswith(f"{_NAME}.") and x != f"{_NAME}.config"]
    modules = {name: sys.modules.pop(name) for name in early}
    hidden = {x: members.pop(x) for x in {"__path__", *(name.split(".")[2] for name in early)}}

    def finish(name: str) -> Any:
        del members["__getattr__"]
        members.update(hidden)
        sys.modules.update(modules)
        spec.loader.exec_module(package)
        return getattr(package, name)

    members["__getattr__"] = finish
