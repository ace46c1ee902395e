"""Dynamo notes which module made a node only for `module(x)`. So it does for any method now."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo.variables import UserMethodVariable

from fulgurite.torch_internals.faithful.patching import Correction, around


def corrections() -> Iterator[Correction]:
    yield around(UserMethodVariable, "call_function", _inside_of_its_module)


def _inside_of_its_module(call: Any, method: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    # Reading an attribute of a lazy variable would add guards.
    (owner,) = method.self_args()
    module = vars(owner.unwrap()).get("value") if owner.is_realized() else None
    if not isinstance(module, nn.Module) or tx.export:
        return call(method, tx, args, kwargs)
    key = f"{id(module)}@method{len(tx.nn_module_stack)}"
    tx.nn_module_stack[key] = "", type(module)
    try:
        return call(method, tx, args, kwargs)
    finally:
        del tx.nn_module_stack[key]
