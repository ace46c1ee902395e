"""Finds the records of what was compiled for a Program, or for a result of `torch.compile`."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from fulgurite.frontend.dynamo import Frontend
from fulgurite.frontend.frame_hook import FrameHook
from fulgurite.frontend.graph import Graph
from fulgurite.torch_internals import compiled

# The frame hooks of `torch.compile`, each with its backend and its kind of model.
_HOOKS: WeakKeyDictionary[FrameHook, tuple[Any, Hashable]] = WeakKeyDictionary()


class Part(NamedTuple):
    """A module or a function, and a frame hook that has compiled for it."""

    model: Any
    frame_hook: FrameHook


def name_of(model: Any) -> str:
    return getattr(model, "__qualname__", type(model).__name__)


def remember(frame_hook: FrameHook, made: compiled.Compiled) -> None:
    _HOOKS[frame_hook] = made.backend, _kind(made.model)


def hooks_for(made: compiled.Compiled) -> list[FrameHook]:
    """Its own, and those of equal models, whose graphs Dynamo gives it without asking us."""
    own, wanted = getattr(made.callback, "frame_hook", None), (made.backend, _kind(made.model))
    return [
        frame_hook
        for frame_hook, key in list(_HOOKS.items())
        if frame_hook is own or (key == wanted and compiled.is_cached(key[0]))
    ]


def _kind(model: Any) -> Hashable:
    """It refers to nothing of the model, not even to its class."""
    if isinstance(model, nn.Module):
        classes = ((id(type(part)), type(part).__name__) for part in model.modules())
        parameters = (x for x in model.parameters() if not nn.parameter.is_lazy(x))
        return (*classes, *(tuple(x.shape) for x in parameters))
    if inspect.ismethod(model):
        return _kind(model.__func__), _kind(model.__self__)
    return id(getattr(inspect.unwrap(model), "__code__", model)), name_of(model)


def parts_of(program: Any) -> tuple[str, Sequence[Part]]:
    """Its name too. A module that is not compiled itself has the parts of its submodules."""
    if found := _compiled(program):
        return name_of(found[0]), [Part(found[0], frame_hook) for frame_hook in found[1]]
    inner = (
        filter(None, map(_compiled, program.modules())) if isinstance(program, nn.Module) else ()
    )
    if not (inner := list(inner)):
        raise TypeError(
            'expected a Program, or a result of torch.compile(..., backend="fulgurite"), '
            f"but {name_of(program)} is not compiled by Fulgurite"
        )
    parts = {hook: Part(model, hook) for model, hooks in inner for hook in hooks}
    return name_of(program), list(parts.values())


def graphs_of(parts: Sequence[Part]) -> list[Graph]:
    return [graph for part in parts for graph in part.frame_hook.graphs]


def _compiled(thing: Any) -> tuple[Any, Sequence[FrameHook]] | None:
    # What `torch.compile` puts around a Program would hand on a plain look-up.
    if inspect.getattr_static(thing, "_model_frontend", None) is not None:
        frontend: Frontend = thing._model_frontend
        return frontend.function, [frontend.frame_hook]
    if (made := compiled.compilation_of(thing)) is None:
        return None
    is_ours = getattr(made.compiler, "__module__", None) == "fulgurite.frontend.backend"
    hooks = hooks_for(made)
    return (made.model, hooks) if is_ours or hooks else None
