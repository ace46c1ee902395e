"""A Program as one file, which runs and trains without the code of its model or its passes."""

import os

from fulgurite.frontend.dynamo import Frontend
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.saving import container, stable_ir
from fulgurite.saving.convention import describe
from fulgurite.saving.loaded import LoadedProgram
from fulgurite.saving.retracing import GRAPH_BREAK, retrace

# What a description that no release has written leads to. Its checksum is right.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def save(frontend: Frontend, path: str | os.PathLike[str]) -> None:
    try:
        contents = _contents(frontend)
    except Diagnostic as error:
        error.message = f"cannot save {frontend.frame_hook.name}: {error.message}"
        raise
    container.write(path, contents)


def _contents(frontend: Frontend) -> container.Contents:
    hook, call = frontend.frame_hook, frontend.first_call
    if call is None or not hook.graphs:
        advice = hook.deferred or "call it, or give example inputs to lower()"
        raise Diagnostic(f"no graph is captured: {advice}")
    modules = (x.executable.module for x in hook.graphs if x.executable)
    if any(ShapeEnv(module).is_part_of_a_call for module in modules):
        raise Diagnostic(f"{GRAPH_BREAK}; explain() says where")
    if len(hook.graphs) > 1:
        raise Diagnostic(
            f"it has {len(hook.graphs)} graphs, and a file holds one; explain() says why. Lower "
            "the model again for one kind of call, with dynamic=True if sizes change"
        )
    (graph,) = hook.graphs
    if graph.executable is None:
        raise Diagnostic(f"it runs in eager: {graph.eager_reason}", graph.place)
    if graph.calling.exchange is not None:
        raise Diagnostic("it calls backward() or an optimizer; save the model's Program instead")
    if graph.around is not None:
        raise Diagnostic("it was compiled under a torch.func transform, or for dual tensors")
    if graph.calling.subclasses is not None:
        raise Diagnostic("it holds, takes or gives a subclass of Tensor")
    text = stable_ir.text_of(graph.ir, graph.passes)
    retraced = retrace(frontend.function, frontend.options, call)
    return container.Contents(text, *describe(retraced, graph))


def load(path: str | os.PathLike[str]) -> LoadedProgram:
    """What `Program.save` has written, as an `nn.Module` with the model's parameters and buffers.

    It runs no code from the file, and builds its kernels for this machine. A file that is damaged,
    or from a later release, raises a `Diagnostic`.
    """
    try:
        contents = container.read(path)
        try:
            return LoadedProgram(contents, os.fspath(path))
        except _MALFORMED as error:
            raise Diagnostic(f"it is damaged: {type(error).__name__}: {error}") from error
    except Diagnostic as error:
        error.message = f"cannot load {os.fspath(path)}: {error.message}"
        raise
