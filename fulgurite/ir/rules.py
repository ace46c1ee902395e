"""What gradient rules and decompositions share, whether they are ours or a user's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import handle_torch_function

from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType, can_have_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals import FakeTensor


def call_rule(rule: Callable[..., Any], what: str, *arguments: Any) -> Any:
    try:
        return rule(*arguments)
    except Unsupported as error:
        if getattr(rule, "__module__", "").startswith("fulgurite."):
            raise
        # It would send the graph to eager, where a user's rule is lost without a word.
        raise PassFailed(f"{what} gave up: {error}") from error


def call_on_tensors(operator: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Hand the call of a user's own operator to `emit`, which is tracing a PyTorch function."""
    tensors = [x for x in flatten([*positional, *named.values()]) if isinstance(x, torch.Tensor)]
    if not all(isinstance(x, FakeTensor) for x in tensors):
        raise InvalidIR(f"{operator} takes Values, or the tensors that fulgurite.emit traces")
    return handle_torch_function(operator, tensors, *positional, **named)


def checked_cotangents(grads: Any, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """There is one for each argument up to the last float tensor, and it may be broadcast."""
    if not isinstance(grads, Value | tuple | list):
        raise InvalidIR(f"the rule must return a gradient for each argument, got {grads!r}")
    grads = (grads,) if isinstance(grads, Value) else tuple(grads)
    for index, (name, argument) in enumerate(arguments.items()):
        primals = flatten(argument)
        if not any(is_tensor(x) and can_have_grad(x.dtype) for x in primals):
            continue
        if index >= len(grads):
            hint = "return None if it has no gradient"
            raise InvalidIR(f"the rule gives nothing for '{name}'; {hint}")
        if grads[index] is None:
            continue
        if len(cotangents := flatten(grads[index])) != len(primals):
            raise InvalidIR(f"'{name}' needs {len(primals)} gradients")
        for cotangent, primal in zip(cotangents, primals, strict=True):
            if cotangent is None or not is_tensor(primal):
                continue
            if not is_tensor(cotangent) or not _broadcasts(primal.shape, cotangent.shape):
                raise InvalidIR(f"the rule gives {cotangent!r} for '{name}', a {primal}")
    return grads


def checked_results(made: Any, types: Sequence[Any], what: str) -> list[Any]:
    """There is a value for each type, which broadcasts to it."""
    if len(values := flatten(made)) != len(types):
        raise InvalidIR(f"{what} needs {len(types)} values, got {len(values)}")
    for value, type in zip(values, types, strict=True):
        if not isinstance(type, TensorType):
            continue
        if not is_tensor(value) or not _broadcasts(value.shape, type.shape):
            raise InvalidIR(f"{what} gives {value!r}, not {type}")
    return values


def _broadcasts(small: Shape, large: Shape) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(
        a == 1 or shape_env().equal(a, b) or shape_env().equal(a, 1) for a, b in pairs
    )
