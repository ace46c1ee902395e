"""A user's `autograd.Function`: its forward inline, and its backward attached as a function.

Backward is recorded twice: as a plain `backward()` runs it, and as `create_graph=True` does.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd import Function

from fulgurite import torch_internals as internals
from fulgurite.capture.custom_backward import Context, CustomBackward, as_tuple, for_backward
from fulgurite.dialects.torch.autograd import attach, detach
from fulgurite.ir.errors import Diagnostic, UnsoundTrace, Unsupported
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals import custom_functions

if TYPE_CHECKING:
    from fulgurite.capture.interpreter import GraphRecorder


class Methods(NamedTuple):
    # Each takes a `Context` first. Backward takes what records it before that.
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    jvp: Callable[..., Any]
    is_once_differentiable: bool


def record_traced_function(
    graphs: "GraphRecorder", node: fx.Node, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """One whose forward and backward Dynamo has made graphs of."""
    forward_body, backward_body, *args = args
    # In torch 2.10 both bodies take a `ctx`, and only the leading arguments get gradients.
    mask = options.get("args_tensor_mask")
    unused, given = ((), args) if mask is None else ((None,), args[: sum(mask)])

    def forward(ctx: Context, *_: Any) -> Any:
        returned, ctx.kept = graphs.run(forward_body, *unused, *args)
        torch.set_grad_enabled(False)  # The body ends by turning it on.
        outputs = as_tuple(returned)
        ctx.mark_dirty(*(outputs[index] for index in options.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(outputs[i] for i in options["non_differentiable_idx"]))
        ctx.save_for_backward(*(x for x in ctx.kept if isinstance(x, Tensor)))
        return returned

    def backward(graphs: "GraphRecorder", ctx: Context, *grads: Any) -> Any:
        saved = iter(ctx.saved_tensors)
        kept = [next(saved) if isinstance(x, Tensor) else x for x in ctx.kept]
        return tuple(flatten(graphs.run(backward_body, *unused, *grads, *kept)))

    tensors = [arg for arg in given if isinstance(arg, Tensor)]
    versions = internals.versions_of(tensors)
    is_once = custom_functions.ONCE_DIFFERENTIABLE in node.meta
    returned = Application(graphs, Methods(forward, backward, Function.jvp, is_once)).run(given)
    if mask is not None and versions != internals.versions_of(tensors):
        raise UnsoundTrace(
            "a custom Function writes to an input, and torch 2.10 drops its mark_dirty"
        )
    return returned


@contextmanager
def recording_applications(graphs: "GraphRecorder") -> Iterator[None]:
    """Meanwhile each `apply` that reaches autograd, below any transforms, is recorded."""
    try:
        with custom_functions.intercepting(functools.partial(_record_class, graphs)):
            yield
    except (Unsupported, Diagnostic):
        raise
    except Exception as error:  # A user's method may raise anything, and eager will say what.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Unsupported(f"tracing a custom Function raises {reason}") from error


def _record_class(graphs: "GraphRecorder", kind: Any, *args: Any, **kwargs: Any) -> Any:
    has_setup = kind.setup_context is not Function.setup_context
    if has_setup:
        bound = inspect.signature(kind.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        raise Unsupported(f"{kind.__name__}.apply is given an argument by its name")
    reverse = kind.backward if kind.vjp is Function.vjp else kind.vjp

    def forward(ctx: Context, *inputs: Any) -> Any:
        if not has_setup:
            return kind.forward(ctx, *inputs)
        returned = kind.forward(*inputs)
        kind.setup_context(ctx, inputs, returned)
        return returned

    def backward(graphs: "GraphRecorder", ctx: Context, *grads: Any) -> Any:
        with recording_applications(graphs):
            return reverse(ctx, *grads)

    is_once = custom_functions.is_once_differentiable(reverse)
    return Application(graphs, Methods(forward, backward, kind.jvp, is_once)).run(args)


class Application:
    """One call of `apply`. Autograd itself decides which outputs require grad."""

    def __init__(self, graphs: "GraphRecorder", methods: Methods) -> None:
        self._graphs, self._methods = graphs, methods
        self._is_tracked, self._is_joined = torch.is_grad_enabled(), False
        graphs.applications.append(self)

    def run(self, args: Sequence[Any]) -> Any:
        returned = _apply(weakref.proxy(self), *custom_functions.unwrap_dead(args))
        self._join()
        return returned

    def forward(self, ctx: Any, args: Sequence[Any]) -> Any:
        recorder = self._graphs.recorder
        context = self._context = Context(ctx.needs_input_grad[1:])
        self._is_tracked &= any(context.needs_input_grad) and not recorder.is_rehearsing
        self._is_tracked &= not recorder.follows_autograd
        if self._is_tracked:
            needed = zip(args, context.needs_input_grad, strict=True)
            self._inputs = [recorder.read(x) if is_needed else None for x, is_needed in needed]
        returned = self._methods.forward(context, *args)
        marked = (*context.dirty_tensors, *context.non_differentiable)
        # Autograd would do the same, but `jvp` runs before its result could be seen.
        self._outputs = tuple(
            y.view_as(y) if self._is_tracked and _among(y, args) and not _among(y, marked) else y
            for y in as_tuple(returned)
        )
        recorder.settle()
        ctx.mark_dirty(*context.dirty_tensors)
        ctx.mark_non_differentiable(*context.non_differentiable)
        ctx.save_for_backward(*context.to_save)
        ctx.set_materialize_grads(context.materialize_grads)
        return self._outputs if isinstance(returned, tuple) else self._outputs[0]

    def backward(self, ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        """Only a `torch.autograd.grad` inside the program runs it, to learn its types."""
        self._context.saved_tensors = ctx.saved_tensors
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return as_tuple(self._methods.backward(self._graphs, self._context, *grads))

    def jvp(self, tangents: Sequence[Any]) -> Any:
        self._join()  # The outputs have their history by now, and a tangent may depend on them.
        self._context.saved_tensors = self._context.saved_for_forward
        return self._methods.jvp(self._context, *tangents)

    def _join(self) -> None:
        """Give the outputs their gradient in the IR."""
        graphs, context, outputs = self._graphs, self._context, self._outputs
        joined = [
            index
            for index, y in enumerate(outputs)
            if isinstance(y, Tensor)
            and y.requires_grad
            and not _among(y, context.non_differentiable)
        ]
        if self._is_joined or not (self._is_tracked and joined):
            return
        self._is_joined, recorder = True, graphs.recorder
        if not recorder.tracks_grad:
            raise Unsupported("a custom Function is differentiated inside another one's backward")
        if len(joined) > 1 and not context.materialize_grads:
            raise Unsupported("a custom Function with several outputs does not materialize grads")
        for item in internals.tree_leaves(for_backward(context)):
            if isinstance(item, Tensor) and not _among(item, context.to_save):
                graphs.saved.note(item)  # Autograd reports the others itself.
        values = [detach(recorder.read(outputs[index])) for index in joined]
        backward = CustomBackward(graphs, self._methods.backward, context, outputs, joined)
        named = backward.record(self._inputs, is_once=self._methods.is_once_differentiable)
        graphs.hooks.note_function(list(filter(None, self._inputs)), named["inputs"])
        types = [value.type.replace(grad=True) for value in values]
        node = attach.emit(attach.bind([], {"outputs": values, **named}), types)
        for index, value in zip(joined, node.values, strict=True):
            slot = recorder.slot(outputs[index])
            if _among(outputs[index], context.dirty_tensors):
                slot.write(value, tracked=True)
            else:
                slot.value, slot.pinned = value, slot.view is not None


def _among(item: Any, items: Sequence[Any]) -> bool:
    return isinstance(item, Tensor) and any(item is other for other in items)


class _Applied(Function):
    """It holds its `Application` weakly, since that holds its outputs."""

    @staticmethod
    def forward(ctx: Any, application: Application, *args: Any) -> Any:
        ctx.application = application
        return application.forward(ctx, args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.application.backward(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.application.jvp(tangents[1:])


_apply = _Applied.apply
