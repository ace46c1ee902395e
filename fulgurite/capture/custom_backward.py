"""Records the backward of a custom Function as functions of the module."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.autograd import ONCE_DIFFERENTIABLE, detach, fit_gradient
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, shape_env
from fulgurite.ir.calls import reference_to
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.types import without_grad
from fulgurite.ir.value import Value
from fulgurite.torch_internals import subclasses

if TYPE_CHECKING:
    from fulgurite.capture.interpreter import GraphRecorder

# A backward may apply Functions, whose backwards do so too. This is enough for four derivatives.
_MAX_NESTING = 3


class Context:
    """Stands for `ctx`, and shows all that forward has put there."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.materialize_grads = needs_input_grad, True
        self.to_save = self.saved_for_forward = self.dirty_tensors = self.non_differentiable = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


def for_backward(context: Context) -> dict[str, Any]:
    """The attributes that backward may read."""
    hidden = ("to_save", "saved_for_forward", "dirty_tensors", "non_differentiable")
    own = {name: value for name, value in vars(context).items() if name not in hidden}
    return own | {"saved_tensors": context.to_save}


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


class CustomBackward:
    """That of one application. `joined` has the positions of the outputs that require grad."""

    def __init__(
        self,
        graphs: "GraphRecorder",
        run: Callable[..., Any],
        context: Context,
        outputs: Sequence[Any],
        joined: Sequence[int],
    ) -> None:
        self._graphs, self._run, self._outputs, self._joined = graphs, run, outputs, joined
        self._outer, self._attributes = graphs.recorder, for_backward(context)
        results = {id(outputs[index]): position for position, index in enumerate(joined)}
        items = {
            id(item): item for item in subclasses.leaves(internals.tree_leaves(self._attributes))
        }
        read = ((item, self._outer.read(item)) for item in items.values())
        self._saved = [
            (item, detach(value) if id(item) in results else value)
            for item, value in read
            if isinstance(value, Value)
        ]
        self._own_results = [results[key] for key in items if key in results]

    def record(self, inputs: Sequence[Value | None], *, is_once: bool) -> dict[str, Any]:
        """The arguments of `torch.attach`, but for its outputs."""
        block, reached = self._record(inputs, with_history=False)
        func = self._add("custom_backward", block, is_once=is_once)
        named = {
            "backward": reference_to(func),
            "inputs": [inputs[index] for index in reached],
            "saved": [value for _, value in self._saved],
        }
        if is_once or self._graphs.nesting == _MAX_NESTING:
            return named
        try:
            with internals.modes_restored():
                block, reached_again = self._record(inputs, with_history=True)
        except (Unsupported, RuntimeError):  # Autograd refuses `out=`, for example.
            return named
        if reached_again == reached:
            named["vjp"] = reference_to(self._add("custom_vjp", block))
            named["own_results"] = tuple(self._own_results)
        return named

    def _add(self, name: str, block: Block, *, is_once: bool = False) -> FuncOp:
        """Equal layers share the function, so that they stay equal."""
        functions.erase_dead_ops(block)
        known = self._graphs.backwards[name, is_once, *block.arg_types]
        for func in known:
            if func.body.block.is_structurally_equivalent(block):
                return func
        known.append(func := functions.add_function(self._outer.builder.module, name, block))
        if is_once:
            func.attributes[ONCE_DIFFERENTIABLE] = UnitAttr()
        return func

    def _record(
        self, inputs: Sequence[Value | None], *, with_history: bool
    ) -> tuple[Block, list[int]]:
        """The block, and the positions of the inputs that it returns a gradient for."""
        outer, block = self._outer, Block()
        inner = Recorder(Builder(outer.builder.module, block), tracks_grad=with_history)
        inner.builder.provenance = outer.builder.provenance._replace(checkpoint=None)
        graphs = type(self._graphs)(inner, self._graphs.module_of, self._graphs.nesting + 1)
        with (
            internals.without_dispatch_modes(),
            internals.without_autocast(),
            torch.set_grad_enabled(with_history),
            graphs.saved.watching(),
            inner.recording(),
        ):
            context, saved, cotangents = self._bind_arguments(inner)
            before = internals.tree_leaves(vars(context))
            grads = as_tuple(self._run(graphs, context, *cotangents))
            inner.end_node()
            if list(map(id, before)) != list(map(id, internals.tree_leaves(vars(context)))):
                raise Unsupported("a custom Function's backward changes its ctx")
            if len(grads) < len(inputs) or any(x is not None for x in grads[len(inputs) :]):
                raise Unsupported(
                    "a custom Function's backward does not give one gradient an input"
                )
            reached = {
                index: _fitted(inner.read(grad), primal)
                for index, (primal, grad) in enumerate(zip(inputs, grads, strict=False))
                if primal is not None and primal.grad and grad is not None
            }
            if any(isinstance(x, Tensor) and inner.slot(x).memory.writes for x in saved):
                raise Unsupported("a custom Function's backward writes to a saved tensor")
        block.add_op(ReturnOp(*(grad.ssa for grad in reached.values())))
        return block, list(reached)

    def _bind_arguments(self, inner: Recorder) -> tuple[Context, list[Any], list[Any]]:
        """The function takes what was saved, then any own results, and then the cotangents."""
        block, outer = inner.builder.place, self._outer
        assert isinstance(block, Block)

        def bind(type: Any, like: Any = None) -> Any:
            type = type if inner.tracks_grad else without_grad(type)
            parameter = Value(block.insert_arg(type, len(block.args)))
            if not parameter.is_tensor:
                return inner.bind_scalar(parameter, outer.fakes.size(like))
            strides = None if like is None else outer.slot(like).strides
            return inner.bind(parameter, strides, is_leaf=not parameter.grad)

        fakes = {id(item): bind(value.ssa.type, item) for item, value in self._saved}
        for position in self._own_results if inner.tracks_grad else ():
            y = self._outputs[self._joined[position]]
            fakes[id(y)] = bind(outer.fakes.type(y, grad=True), y)
        context = Context(())
        rebound = functools.partial(subclasses.map_leaves, lambda x: fakes.get(id(x), x))
        vars(context).update(internals.tree_map(rebound, self._attributes))
        cotangents = [
            bind(outer.fakes.type(y, grad=True)) if index in self._joined else None
            for index, y in enumerate(self._outputs)
        ]
        for index, y in enumerate(self._outputs if context.materialize_grads else ()):
            if isinstance(y, Tensor) and index not in self._joined:
                cotangents[index] = torch.zeros(y.shape, dtype=y.dtype, device=y.device)
        return context, list(fakes.values()), cotangents


def _fitted(grad: Any, primal: Value) -> Value:
    fits = isinstance(grad, Value) and grad.is_tensor and grad.ndim >= primal.ndim
    pairs = zip(reversed(primal.shape), reversed(grad.shape), strict=False) if fits else ()
    if not (fits and all(a == 1 or shape_env().equal(a, b) for a, b in pairs)):
        raise Unsupported(f"a custom Function's backward gives {grad} for an input of {primal}")
    return fit_gradient(grad, primal.type)
