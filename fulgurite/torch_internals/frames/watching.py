"""Notes what Dynamo learns of the process without a guard, as it traces a frame."""

import contextlib
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import attrs
import torch
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import (
    TorchInGraphFunctionVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
    functions,
)
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.misc import PythonModuleVariable
from torch.fx.node import map_aggregate

from fulgurite.torch_internals.checkpoints import checkpoint_contexts
from fulgurite.torch_internals.faithful import python
from fulgurite.torch_internals.faithful.patching import around
from fulgurite.torch_internals.fingerprints import (
    LITERALS,
    Fingerprints,
    NotStorable,
    is_trusted,
    is_trusted_module,
)

_ASKS = re.compile(r"_?(is|get|has|can|current)_.*|.*_(available|enabled|count)")
_TRACKING = UserDefinedObjectVariable, UnspecializedNNModuleVariable
# A function or the source of one, its positional arguments and its named ones.
Query = tuple[Any, tuple[Any, ...], dict[str, Any]]


@attrs.define
class Watched:
    # From the `OutputGraph`, which Dynamo empties once its guards are built.
    guards: list[Any] = attrs.Factory(list)
    extents: dict[Any, Any] = attrs.Factory(dict)
    ordered: list[Any] = attrs.Factory(list)
    # The ids of the objects whose attributes Dynamo guards one by one, as it reads them.
    tracked: set[int] = attrs.Factory(set)
    made_up: set[str] = attrs.Factory(set)
    codes: list[CodeType] = attrs.Factory(list)
    # Calls that Dynamo has replaced by their results, such as `torch.cuda.is_available()`.
    queries: list[Query] = attrs.Factory(list)
    # PyTorch's functions that it has run or put into the graph, and not traced.
    called: dict[int, Any] = attrs.Factory(dict)
    # The objects that it has looked at without knowing a way to them.
    sourceless: list[Any] = attrs.Factory(list)
    # Why another process could not tell whether the trace is still right.
    obstacle: str | None = None

    def require_covered(self, prints: Fingerprints) -> None:
        """Raise unless the fingerprints cover all code and all objects that the trace has used."""
        for code in self.codes:
            if not prints.has_described(code) and not is_trusted(code.co_filename):
                raise NotStorable(f"no guard leads to {code.co_qualname}")
        for x in self.sourceless:
            named = x if isinstance(x, type | FunctionType) else type(x)
            is_known = prints.has_described(x) or is_trusted_module(named.__module__)
            if id(x) in prints.opaque or not is_known:
                raise NotStorable(f"Dynamo has read a {named.__qualname__} without a guard")


@contextlib.contextmanager
def watching() -> Iterator[Watched]:
    watched = Watched()

    def build_guards(build: Any, manager: Any, code: Any, output: Any, *a: Any, **k: Any) -> None:
        build(manager, code, output, *a, **k)
        watched.guards, watched.ordered = list(output.guards), list(output.guard_on_key_order)
        watched.extents = dict(output.input_source_to_sizes_strides)
        watched.made_up = {*output.installed_globals, *output.import_sources}
        watched.codes = list(output.tracing_context.traced_code)

    def clean_up(clean: Any, output: Any) -> None:
        variables = output.side_effects.id_to_variable.items()
        watched.tracked = {key for key, x in variables if type(x) in _TRACKING and x.source}
        clean(output)

    def wrap(create: Any, tx: Any, value: Any) -> Any:
        if type(value) not in LITERALS:
            watched.sourceless.append(value)
        return create(tx, value)

    def assume(invoke: Any, tx: Any, function: Any, name: str, *arguments: Any) -> Any:
        watched.obstacle = f"the result of {name} is assumed to be constant"
        return invoke(tx, function, name, *arguments)

    def has(ask: Any, module: Any, tx: Any, name: str) -> Any:
        watched.queries.append((hasattr, (module.value, name), {}))
        return ask(module, tx, name)

    def call(trace: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = trace(function, tx, args, kwargs)
        asks = _ASKS.fullmatch(getattr(function.value, "__name__", ""))
        if asks and all(x.is_python_constant() for x in (result, *args, *kwargs.values())):
            named = {name: x.as_python_constant() for name, x in kwargs.items()}
            query = function.value, tuple(x.as_python_constant() for x in args), named
            watched.queries += [query] * (query not in watched.queries)
        else:
            watched.called[id(function.value)] = function.value
        return result

    def call_memoized(call: Any, source: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        watched.queries.append((source, args, kwargs))
        if source is None:
            watched.obstacle = f"no guard leads to the cache of {function.__name__}"
        return call(source, function, *args, **kwargs)

    with (
        around(python, "call_memoized", call_memoized),
        around(CheckFunctionManager, "__init__", build_guards),
        around(OutputGraph, "cleanup", clean_up),
        around(SourcelessBuilder, "create", wrap),
        around(functions, "invoke_and_store_as_constant", assume),
        around(PythonModuleVariable, "call_obj_hasattr", has),
        around(TorchInGraphFunctionVariable, "call_function", call),
    ):
        yield watched


def functions_of(graph: torch.fx.GraphModule) -> list[Any]:
    """Those that capture runs, and whose reads nobody guards. Raises unless all are PyTorch's."""
    found: dict[int, Any] = {}
    for module in graph.modules():
        if not isinstance(module, torch.fx.GraphModule) or checkpoint_contexts(module):
            raise NotStorable("its graph holds a module or the policy of a checkpoint")
        for node in module.graph.nodes:
            used = [node.target] if node.op == "call_function" else []
            map_aggregate((node.args, node.kwargs), used.append)
            if node.op == "call_method":
                used.append(vars(torch.Tensor).get(str(node.target)))
            found |= {id(x): x for x in used if callable(x)}
    for x in found.values():
        if not _is_pytorchs(x):
            raise NotStorable(f"its graph calls {getattr(x, '__name__', x)}")
    return list(found.values())


def _is_pytorchs(x: Any) -> bool:
    if isinstance(x, FunctionType):
        return is_trusted(x.__code__.co_filename)
    if isinstance(x, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(x).startswith("aten.")
    owner = getattr(x, "__objclass__", None) or getattr(x, "__self__", None)
    names = getattr(x, "__module__", None), getattr(owner, "__module__", None)
    is_builtin = not hasattr(x, "__dict__") or isinstance(x, type | torch._ops.OperatorBase)
    return is_builtin and any(map(is_trusted_module, names))
