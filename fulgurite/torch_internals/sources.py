"""How the frame that Dynamo is compiling reaches its modules and tensors. Call in a backend."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn
from torch._dynamo import eval_frame
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Source as Source
from torch._guards import TracingContext

from fulgurite.torch_internals.faithful.patching import add_guard
from fulgurite.torch_internals.guards import revisited

# A module, and Dynamo's source for it. Its `name` is an expression such as `L['self'].fc`.
Used = tuple[nn.Module, Any]


def used_modules() -> list[Used]:
    if visit := revisited():
        return visit.modules
    output = InstructionTranslator.current_tx().output
    variables = output.side_effects.id_to_variable.values()
    found = ((vars(variable).get("value"), variable.source) for variable in variables)
    return [(x, source) for x, source in found if isinstance(x, nn.Module) and source is not None]


def variable_of(source: Any) -> str:
    """The name of the variable, attribute or key that a source ends in."""
    if cell := re.fullmatch(r"(.*)\.__closure__\[(\d+)\]\.cell_contents", source.name):
        return value_of(cell[1]).__code__.co_freevars[int(cell[2])]
    return re.findall(r"\w+", source.name)[-1]


def value_of(expression: str) -> Any:
    if visit := revisited():
        return visit.value_of(expression)
    frame: Any = InstructionTranslator.current_tx().output.root_tx
    return eval(expression, {"L": frame.f_locals, "G": frame.f_globals, **_get_closure_vars()})


def of_inputs(graph: fx.GraphModule | None) -> list[Any]:
    if visit := revisited():
        return list(visit.sources)
    assert graph is not None
    return [node.meta["grapharg"].source for node in graph.graph.find_nodes(op="placeholder")]


def below(source: Any, path: str) -> Any:
    """The source of an attribute, such as `inner.scale`."""
    return functools.reduce(AttrSource, filter(None, path.split(".")), source)


def arguments_of(source: Any) -> tuple[Any, ...]:
    """Those that make an equal source. In torch 2.10, a source's own pickle has too many."""
    return tuple(getattr(source, field.name) for field in dataclasses.fields(source) if field.init)


def bases_of(source: Any) -> Iterator[Any]:
    while (source := getattr(source, "base", None)) is not None:
        yield source


def modules_around(node: fx.Node) -> Iterator[tuple[str, str]]:
    """Innermost first, the id of each module that was being called, and Dynamo's path to it."""
    for key, (path, _) in reversed(node.meta.get("nn_module_stack", {}).items()):
        yield key.partition("@")[0], path


def running_modules() -> list[nn.Module]:
    """Those with a method that is running inside of the compiled call, outermost first."""
    frame, found = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        code = frame.f_code
        if frame.f_globals is vars(eval_frame) and code.co_name == "compile_wrapper":
            break
        is_method = code.co_varnames[:1] == ("self",)
        if is_method and isinstance(module := frame.f_locals.get("self"), nn.Module):
            found.append(module)
    return found[::-1]


def guard_source(source: Any, holds: Callable[[Any], bool], text: str) -> None:
    """Compile the frame again for a call at which this is false of the source's value."""
    if visit := revisited():
        return visit.guard([source], holds, text)

    def install(builder: Any, guard: Any) -> None:
        add_guard(builder.get_guard_manager(guard), holds, text)

    TracingContext.get().guards_context.dynamo_guards.add(source.make_guard(install))
