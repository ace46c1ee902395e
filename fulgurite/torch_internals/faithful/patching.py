"""The means of a correction."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn
from unittest.mock import patch

from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import TensorVariable

Correction = contextlib.AbstractContextManager[Any]


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> Correction:
    """Meanwhile `owner.name(...)` is `replacement(original, ...)`."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def leave_to_eager(construct: str, why: str) -> NoReturn:
    """Break the graph at the instruction that is being traced."""
    unimplemented(gb_type=construct, context="", explanation=why, hints=[])


def is_given(kwargs: dict[str, Any], name: str) -> bool:
    """Whether a traced call has this argument, and it is not None."""
    if (value := kwargs.get(name)) is None:
        return False
    return not value.is_python_constant() or value.as_python_constant() is not None


def fake_of(tensor: Any) -> Any:
    return tensor.as_proxy().node.meta["example_value"]


def requires_grad(variable: Any) -> bool:
    """False for all but a tensor."""
    return isinstance(variable, TensorVariable) and fake_of(variable).requires_grad


def add_guard(manager: Any, holds: Callable[[Any], bool], text: str) -> None:
    manager.add_lambda_guard(holds, [text], *without_stack(manager.add_lambda_guard))


def without_stack(add: Any) -> tuple[None, ...]:
    """A guard's last argument came amid the pre-releases of torch 2.11, so no version tells."""
    return (None,) if "arg2" in add.__doc__ else ()
