"""Traces a Program's call once more, for all that Dynamo keeps outside of the graph.

No compilation pays for saving this way, and a graph from the cache can be saved like any other.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from xdsl.dialects.builtin import ModuleOp

from fulgurite import torch_internals as internals
from fulgurite.capture.module import capture
from fulgurite.capture.names import Names
from fulgurite.frontend.calls import Call, Other, Sketch, map_leaves, present_settings
from fulgurite.frontend.dynamo import CompileOptions
from fulgurite.frontend.frame_hook import Captured
from fulgurite.ir.errors import Diagnostic, Unsupported
from fulgurite.saving import structure
from fulgurite.torch_internals import dynamo, inspection, sources

GRAPH_BREAK = "a file holds one graph and no Python, but the call has a graph break"
CHANGED = (
    "the model no longer gives the graph that was compiled, as after train() or eval(); "
    "lower it again, and save that Program"
)
_serial = itertools.count()


@attrs.define(init=False, eq=False)
class Retraced:
    function: Callable[..., Any]
    call: Call
    # What Dynamo was given for each of the call's tensors.
    tensors: dict[Sketch, Tensor]
    module: ModuleOp
    # Dynamo's number for each of the module's symbols.
    symbols: dict[str, Any]
    # For each input of the graph that @main takes as a number, Dynamo's symbolic one.
    numbers: dict[int, Any]
    # The arguments of @main that follow the graph's inputs.
    bound: Sequence[Tensor]
    names: Names
    found: inspection.Inspection
    # It takes the call's arguments, calls `graph` with the graph's inputs, and builds the result.
    bytecode: Callable[..., Any]
    graph: Callable[..., Sequence[Any]]

    def _backend(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        model = getattr(self.function, "__self__", self.function)
        root = model if isinstance(model, nn.Module) else None
        self.names = Names(root, (), sources.used_modules())
        with internals.apart_from_the_caller():
            captured = capture(graph, examples, self.names)
        self.module, self.bound = captured.module, captured.bound
        self.symbols, self.numbers = dict(captured.symbols), {}
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            if index in captured.boxed:
                self.numbers[index] = internals.boxed_float(node)
            elif not isinstance(examples[index], Tensor):
                self.numbers[index] = node.meta["example_value"]
        self.found = inspection.Inspection.of_present_trace()
        weak = weakref.proxy(self)
        return lambda *inputs: weak.graph(*inputs)


def retrace(function: Callable[..., Any], options: CompileOptions, call: Call) -> Retraced:
    """It runs neither the model nor a pass."""
    retraced = Retraced()
    retraced.function, retraced.call, retraced.tensors = function, call, {}

    def stand_in(sketch: Any, where: str) -> structure.Node:
        if not isinstance(sketch, Sketch):
            kind = sketch.class_name if isinstance(sketch, Other) else type(sketch).__name__
            raise Diagnostic(
                f"{where} is a {kind}, but a saved program takes only tensors, numbers, strings "
                "and None, in tuples, lists and dicts"
            )
        retraced.tensors[sketch] = sketch.empty()
        return {}

    for name, given in (("args", call.args), ("kwargs", call.kwargs)):
        structure.describe(given, name, stand_in)
    args, kwargs = map_leaves(lambda x: retraced.tensors.get(x, x), (call.args, call.kwargs))

    # A Program's entry has the same variables, after which the graph's inputs are named.
    def entry(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            raise Diagnostic("saving traces the model, but Dynamo is switched off")
        return function(*args, **kwargs)

    def frame_hook(code: Any, convert: Callable[[], Any]) -> Any:
        with inspection.noting_classes():
            converted = convert()
        if converted.guarded_code is None or not hasattr(retraced, "found"):
            raise Diagnostic(CHANGED)
        retraced.bytecode = inspection.without_guards(entry, converted)
        raise Captured

    # Dynamo keeps a backend and what it returns for good.
    weak = weakref.proxy(retraced)
    entry.__code__ = entry.__code__.replace(co_name=f"saved_{next(_serial)}")
    compiled = dynamo.compile_with_hook(
        entry,
        lambda graph, examples: weak._backend(graph, examples),
        frame_hook,
        dynamo.FailedGuards(),
        dynamic=options.dynamic,
        fullgraph=options.fullgraph,
        duck_sizing=options.duck_sizing,
    )
    try:
        with call.modes(), dynamo.refusing_graph_breaks():
            _require_settings(call)
            dynamo.call_without_delay(compiled, args, kwargs)
    except Captured:
        return retraced
    except dynamo.GraphBreak as error:
        raise Diagnostic(f"{GRAPH_BREAK}: {dynamo.gist(str(error))}") from None
    except dynamo.TorchRuntimeError as error:
        raise Diagnostic(CHANGED) from error
    except dynamo.BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, Unsupported):
            raise Diagnostic(CHANGED) from failure.inner_exception
        raise
    raise Diagnostic("saving traces the model, but another backend has taken Dynamo's place")


def _require_settings(call: Call) -> None:
    if inspection.function_modes_active() or internals.has_global_module_hooks():
        raise Diagnostic("a TorchFunctionMode or a global module hook is active")
    for name, now in present_settings().items():
        if now != (then := call.settings[name]):
            raise Diagnostic(f"{name} was {then} when it was compiled, and is {now} now")
