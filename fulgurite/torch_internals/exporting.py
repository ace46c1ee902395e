"""The private parts of `torch.export`, and of the tracer that it runs."""

import contextlib
import copy
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.code_context import code_context
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx._pytree import tree_flatten_spec
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
)
from torch.fx.traceback import preserve_node_meta
from torch.overrides import _pop_mode_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten


def with_examples(exported: ExportedProgram) -> ExportedProgram:
    """Without example inputs, its module would check no size while Dynamo traces it."""
    if exported.example_inputs:
        return exported
    spec: Any = exported.call_spec.in_spec
    exported = copy.copy(exported)
    exported._example_inputs = spec.unflatten([0] * spec.num_leaves)
    return exported


def keep_origins(graph: fx.GraphModule) -> None:
    """Dynamo's nodes for this module's code then get the modules and stacks of its own nodes."""
    code_context.get_context(graph.forward.__code__)["orig_graphmodule"] = weakref.ref(graph)


def trace_apart(
    function: Callable[[], Any], root: nn.Module, tensors: Sequence[Any]
) -> fx.GraphModule:
    """Inside of `torch.export`, trace a function of `tensors` into a graph of its own."""

    def traced(*_: Any) -> Any:
        return function()

    traced._orig_mod = root  # pyright: ignore[reportFunctionMemberAccess]
    options = {"pre_dispatch": True, "record_module_stack": True, "record_stack_traces": True}
    with disable_proxy_modes_tracing(), _without_function_modes(keep="_NonStrict"):
        return make_fx(traced, **options)(*tensors)  # pyright: ignore[reportArgumentType]


@contextlib.contextmanager
def _without_function_modes(keep: str | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        popped = []
        while torch._C._len_torch_function_stack():
            popped.append(stack.enter_context(_pop_mode_temporarily()))
        for mode in popped[::-1]:
            if keep and type(mode).__name__.startswith(keep):
                stack.enter_context(mode)
        yield


@contextlib.contextmanager
def outside_of_export() -> Iterator[None]:
    """Tensors are real again, and no op is recorded."""
    with (
        disable_proxy_modes_tracing(),
        _disable_current_modes(),
        _without_function_modes(),
        no_python_dispatcher(),
        tracing(None),
    ):
        yield


def real_tensor(fake: Any) -> Tensor | None:
    """The weight from which `torch.export` made this one, if it did."""
    if not isinstance(fake, FakeTensor):
        return fake
    converter = fake.fake_mode.fake_tensor_converter
    known = converter.meta_converter.describer.lookup_tensor.items()
    sources = (x for x, key in known if converter.tensor_memo.get(key) is fake)
    return next((x for x in sources if not isinstance(x, FakeTensor)), None)


def call_keeping_origins(function: Any, args: Any, kwargs: Any) -> Any:
    """The module of an `ExportedProgram` has no calls of submodules, but its nodes state them."""
    if not (isinstance(function, fx.GraphModule) and hasattr(function, "_out_spec")):
        return function(*args, **kwargs)
    inputs = tree_flatten_spec((args, kwargs), function._in_spec)  # pyright: ignore[reportArgumentType]
    with preserve_node_meta():
        outputs = fx.Interpreter(function).run(*inputs, enable_io_processing=False)
    return function.graph.process_outputs(outputs)


def _tracer() -> Any:
    mode = get_proxy_mode()
    return mode and mode.tracer


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """In torch 2.10, `torch.compiler.is_exporting()` is true in all code that Dynamo traces."""
    return torch.compiler.is_exporting()


def is_recording() -> bool:
    """Whether this thread is in a trace of `torch.export` that does not use Dynamo."""
    return torch.compiler.is_exporting() and _tracer() is not None


def inside_module(module: nn.Module, function: Callable[[], None]) -> None:
    """The nodes that `function` adds are those of a call of the module."""
    _tracer().call_module(module, function, (), {})


@contextlib.contextmanager
def with_stack(stack: Sequence[tuple[str, int, Any]]) -> Iterator[None]:
    """The nodes that are added meanwhile get these files and lines."""
    graph = _tracer().graph
    last = next(iter(reversed(graph.nodes)))
    yield
    text = "".join(
        f'  File "{file}", line {line}, in forward\n    {linecache.getline(file, line).strip()}\n'
        for file, line, _ in stack
    )
    for node in itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)):
        node.stack_trace = text or node.stack_trace
