"""A graph that Dynamo has traced under the caller's `torch.func` transforms or dual level.

It is captured as it is for one sample, and each call has it transformed as that needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import passes
from fulgurite import torch_internals as internals
from fulgurite.capture.module import Captured, capture
from fulgurite.capture.names import Names
from fulgurite.dialects.torch import autograd, boundary, grad
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op
from fulgurite.pipelines import keeps_values, name_of
from fulgurite.pipelines.derivable import Origin
from fulgurite.pipelines.pieces import in_pieces
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.functions import ERRORS_OF_OPS, FailedWithoutEffect
from fulgurite.torch_internals import dynamo, levels, sources, transforms


class Around:
    """Has to be made while the transforms are active. Its methods compile outside of them."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._is_forward, self._grad_mode = levels.has_dual_level(), torch.is_grad_enabled()
        self._differentiated = list(map(levels.is_differentiated, examples))
        given = sources.of_inputs(graph) if dynamo.is_tracing() else ()
        for source, x, flag in zip(given, examples, self._differentiated, strict=False):
            # Dynamo sees neither a tangent, nor `requires_grad` below a wrapper.
            is_float = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
            if is_float and not flag and (self._is_forward or transforms.is_wrapper(x)):
                sources.guard_source(source, _is_constant, f"{source.name} is not differentiated")

    def capture(self, graph: fx.GraphModule, examples: Sequence[Any], names: Names) -> Captured:
        if transforms.reaches_callers_levels(graph):
            raise Unsupported("it handles the wrappers or tangents of a transform around it")
        graphs = (part.graph for part in graph.modules() if isinstance(part, fx.GraphModule))
        switches = any(x.target is internals.SET_GRAD_ENABLED for y in graphs for x in y.nodes)
        if switches and not self._grad_mode:
            raise Unsupported("it enables grad under a transform")
        # A transform's backward may run without grad too.
        switches = switches or transforms.has_transform(graph)
        # Only a value with `grad` shows where it is detached.
        with torch.inference_mode(False), torch.set_grad_enabled(True):
            captured = capture(graph, examples, names, self._differentiated)
        if captured.subclasses is not None:
            raise Unsupported("it has a subclass of Tensor under a transform")
        for op in functions.bodies(captured.module):
            if what := _refused(op):
                raise Unsupported(f"it {what} under a transform")
            if switches and self._is_forward and _stops_gradients(op):
                raise Unsupported("it uses no_grad, which stops gradients but no tangents")
        return captured

    def passes_before(self, pipeline: Sequence[ModulePass]) -> list[ModulePass]:
        """The user's passes that come before `autodiff`. `default` compiles what is derived."""
        ends = (passes.Autodiff, passes.Decompose)
        end = next((at for at, x in enumerate(pipeline) if isinstance(x, ends)), len(pipeline))
        for step in pipeline[end:]:
            if not keeps_values(step):
                raise Unsupported(f"under a transform, '{name_of(step)}' has to precede autodiff")
        stated = (getattr(x, "target", None) for x in pipeline if type(x) in BUILT_IN.values())
        self._target = next((name for name in stated if name), "auto")
        tidying = (passes.Inline, passes.Canonicalize)
        return [x for x in pipeline[:end] if type(x) not in BUILT_IN.values() or type(x) in tidying]

    def load(self, module: ModuleOp, artifact: Artifact) -> None:
        self._symbols = artifact.convention.symbols
        self._main = in_pieces(module, Origin(self._target, artifact.on_replay))

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        try:
            with internals.without_autocast():  # The casts are ops of the module.
                return self._main(self._symbols(arguments), arguments)
        except ERRORS_OF_OPS as error:
            raise FailedWithoutEffect from error


def _is_constant(x: Any) -> bool:
    return not levels.is_differentiated(x)


def _refused(op: Op) -> str | None:
    if op.operator is boundary.write_back:
        return "writes to an input"
    if op.operator is boundary.set_grad_enabled:
        return "changes its caller's grad mode"
    if op.operator is boundary.result and op.argument("inference"):
        return "returns an inference tensor"
    if op.operator is boundary.alias and "as_strided" in op.argument("view"):
        return "returns the result of as_strided"
    if op.operator is boundary.alias and op.argument("same") is not None:
        return "returns a view that it also computes with"
    if op.operator in (grad.grad, grad.requires_grad, autograd.attach):
        return "uses autograd itself"
    return "has a collective" if communicates(op) else None


def _stops_gradients(op: Op) -> bool:
    is_untracked = op.operator is boundary.alias and not op.argument("tracked")
    return is_untracked or op.operator in (aten("detach"), autograd.with_data)
