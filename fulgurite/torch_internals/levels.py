"""The levels of the transforms that surround a call, from the innermost to plain tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction as FunctionOfOneLevel

__all__ = ["FunctionOfOneLevel"]

_C: Any = torch._C
_functorch: Any = _C._functorch
_Kind = _functorch.TransformType


class Level:
    """Plain tensors, and what every level offers. Autograd and dual tensors work on its own."""

    def lifted(self, x: Tensor) -> Tensor:
        """`x` as a tensor of this level, if it comes from a lower one."""
        return x

    def without_history(self, x: Tensor) -> Tensor:
        """A new tensor on the same memory, which keeps its history at the lower levels."""
        return x.detach()

    def apply(self, function: type[FunctionOfOneLevel], *arguments: Any) -> Any:
        """Make a node in the graph of this level alone."""
        return function.apply(*arguments)  # pyright: ignore


PLAIN = Level()


class Differentiation(Level):
    """`grad`, `vjp` or `jvp`."""

    def __init__(self, interpreter: Any) -> None:
        self._is_reverse, self._level = interpreter.key() == _Kind.Grad, interpreter.level()
        kind = _functorch.CGradInterpreterPtr if self._is_reverse else _functorch.CJvpInterpreterPtr
        # The second points into the first.
        self._interpreter, self._state = interpreter, kind(interpreter)

    def lifted(self, x: Tensor) -> Tensor:
        return self._state.lift(x)

    def unwrap(self, x: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(x, self._level)

    def wrap(self, x: Tensor) -> Tensor:
        return _functorch._wrap_for_grad(x, self._level)

    def without_history(self, x: Tensor) -> Tensor:
        return self.wrap(self.unwrap(x))

    def apply(self, function: type[FunctionOfOneLevel], *arguments: Any) -> Any:
        was_allowed = _functorch.get_single_level_autograd_function_allowed()
        _functorch.set_single_level_autograd_function_allowed(True)
        try:
            return super().apply(function, *arguments)
        finally:
            _functorch.set_single_level_autograd_function_allowed(was_allowed)

    @contextlib.contextmanager
    def left(self) -> Iterator[None]:
        """The level below keeps the mode that it had when this one began, if that was off."""
        reverse, forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
        if self._is_reverse:
            _C._set_grad_enabled(reverse and self._state.prevGradMode())
        else:
            _C._set_fwd_grad_enabled(forward and self._state.prevFwdGradMode())
        try:
            with _popped():
                yield
        finally:
            _C._set_grad_enabled(reverse)
            _C._set_fwd_grad_enabled(forward)


class Batch:
    """`vmap`."""

    def __init__(self, interpreter: Any) -> None:
        state = _functorch.CVmapInterpreterPtr(interpreter)
        self._level, self.size = interpreter.level(), state.batchSize()
        self.randomness: str = state.randomness().name.lower()

    def unwrap(self, x: Tensor) -> tuple[Tensor, int | None]:
        """The whole batch and its dimension, or else `x` and None."""
        return _functorch._unwrap_batched(x, self._level)

    def wrap(self, x: Tensor) -> Tensor:
        """The batch is the first dimension."""
        return _functorch._add_batch_dim(x, 0, self._level)

    def left(self) -> contextlib.AbstractContextManager[Any]:
        return _popped()


class BatchOfGradients(Batch):
    """The older `vmap`, behind `is_grads_batched` and `vectorize`. Only its tensors tell of it."""

    def __init__(self, batched: Sequence[Tensor]) -> None:
        self._level, self.size = max(map(_innermost_batch, batched))
        self.randomness = "error"

    def unwrap(self, x: Tensor) -> tuple[Tensor, int | None]:
        whole = _whole_batch(x, self._level)
        return (x, None) if whole is None else (whole, 0)

    def wrap(self, x: Tensor) -> Tensor:
        return torch._add_batch_dim(x, 0, self._level)  # pyright: ignore

    def left(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def _whole_batch(x: Tensor, level: int) -> Tensor | None:
    """A tensor that lacks the level is expanded to whatever size is asked for."""
    if not _functorch.is_legacy_batchedtensor(x):
        return None
    one, other = (torch._remove_batch_dim(x, level, size, 0) for size in (1, 2))  # pyright: ignore
    return one if one.shape == other.shape else None


def _innermost_batch(x: Tensor) -> tuple[int, int]:
    """Its level and its size."""
    level = 0
    while _functorch.is_legacy_batchedtensor(x):
        whole = _whole_batch(x, level := level + 1)
        x = x if whole is None else whole
    return level, x.shape[0]


@contextlib.contextmanager
def _popped() -> Iterator[None]:
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        yield
    finally:
        _functorch.push_dynamic_layer_stack(layer)


def innermost(tensors: Sequence[Tensor]) -> Level | Batch | None:
    """The level of a call on these tensors. None for `functionalize`."""
    if (interpreter := _functorch.peek_interpreter_stack()) is None:
        batched = list(filter(_functorch.is_legacy_batchedtensor, tensors))
        return BatchOfGradients(batched) if batched else PLAIN
    if interpreter.key() == _Kind.Vmap:
        return Batch(interpreter)
    return Differentiation(interpreter) if interpreter.key() in (_Kind.Grad, _Kind.Jvp) else None


def without_ended_levels(x: Tensor) -> Tensor:
    """What `vjp` has saved outlives its level."""
    while (inner := _functorch.unwrap_if_dead(x)) is not x:
        x = inner
    return x


def has_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_differentiated(x: object) -> bool:
    """Whether it requires grad or has a tangent, at any level."""
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
        return False
    level = innermost([x := without_ended_levels(x)])
    if level is None:
        return True
    if isinstance(level, Batch):
        with level.left():
            return is_differentiated(level.unwrap(x)[0])
    x = level.lifted(x)
    if x.requires_grad and torch.is_grad_enabled():
        return True
    if has_dual_level() and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        return True
    if not isinstance(level, Differentiation):
        return False
    with level.left():
        return is_differentiated(level.unwrap(x))


def is_waited_for(node: Any) -> bool:
    """Whether the backward that is running needs a gradient for this node, if it is one."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf among the inputs of `torch.autograd.grad`.
        return True


def forward_mode_available() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)
