"""The torch ops that Dynamo rewrites, or drops."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from inspect import isgetsetdescriptor
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import output_graph
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import tensortype_to_dtype
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserDefinedClassVariable,
)
from torch._dynamo.variables.lists import SizeVariable
from torch._prims_common import dtype_to_type, type_to_dtype

from fulgurite.torch_internals.faithful.patching import Correction, around, is_given, leave_to_eager
from fulgurite.torch_internals.indexing import with_positions_selected

_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag")
_HALVES = (torch.float16, torch.bfloat16)


def corrections() -> Iterator[Correction]:
    yield around(torch._dynamo.utils, "run_node", _run_node)
    # It would take an error of fake tensors in a pass for a graph break, and so hide our bug.
    yield patch.object(output_graph, "exceptions_allowed_to_be_fallback", ())
    yield around(OutputGraph, "remove_node", _remove_node)
    yield around(UserDefinedClassVariable, "call_function", _construct)
    # Later releases have renamed it, and mended `_attribute`.
    getter = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
    yield around(TensorVariable, getter, _unless_replaced)
    if getter == "var_getattr":
        yield around(TensorVariable, getter, _attribute)
    # Later releases find a method's rewrite in this table, and not by its name.
    table = getattr(TensorVariable, "tp_methods", {})
    for name in ("add_", "addcmul_", "addcdiv_"):
        yield around(TensorVariable, f"method_{name}", _scaled)
        if name in table:
            corrected = type(table[name])(getattr(TensorVariable, f"method_{name}"))
            yield patch.dict(table, {name: corrected})
    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    ours = {torch.addcdiv: _scaled, torch._foreach_lerp_: _lerp_each, torch.full: _full}
    yield patch.dict(handlers, {op: functools.partial(ours[op], handlers[op]) for op in ours})


def _run_node(run: Any, output: Any, node: torch.fx.Node, args: Any, *rest: Any) -> Any:
    # Dynamo raises that error again, in its own way.
    with contextlib.suppress(IndexError), output.shape_env.ignore_fresh_unbacked_symbols():
        args = with_positions_selected(node.target, args)
    return run(output, node, args, *rest)


def _remove_node(remove: Any, output: Any, node: torch.fx.Node) -> None:
    """An unused `x[index]` stays, since it raises at a bad index."""
    tensors = list(filter(_is_tensor, node.all_input_nodes))
    takes_tensor = len(tensors) > 1 or (tensors and node.args[1:] == node.args[:1])
    if not (output.should_exit and node.target is operator.getitem and takes_tensor):
        remove(output, node)


def _is_tensor(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


def _construct(call: Any, kind: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """In the graph a `torch.Size` is a tuple, which a legacy constructor takes for data."""
    is_legacy = kind.value is torch.Tensor or kind.value in tensortype_to_dtype
    if is_legacy and len(args) == 1 and isinstance(args[0], SizeVariable):
        args = list(args[0].items)
        if not args:
            leave_to_eager("A legacy constructor", "Dynamo would take its empty size for data.")
    return call(kind, tx, args, kwargs)


def _unless_replaced(read: Any, tensor: Any, tx: Any, name: str) -> Any:
    """For a property from C++, Dynamo has a rule of its own or asks a fake of another class."""
    kind, inherited = tensor.class_type, vars(torch._C.TensorBase).get(name)
    is_built_in = kind in (torch.Tensor, torch.nn.Parameter) and isgetsetdescriptor(inherited)
    if is_built_in and getattr(kind, name) is not inherited:
        leave_to_eager(f"A replaced Tensor.{name}", "Dynamo would compute the original.")
    return read(tensor, tx, name)


def _attribute(read: Any, tensor: Any, tx: Any, name: str) -> Any:
    """With a source, `x.T` would be read again after the graph, in the caller's grad mode."""
    if name not in _VIEW_ATTRIBUTES:
        return read(tensor, tx, name)
    with patch.object(tensor, "source", None):
        return read(tensor, tx, name)


def _scaled(rewrite: Any, *args: Any, **kwargs: Any) -> Any:
    """An op with a factor, which Dynamo splits into steps that each round and may overflow.

    None leaves the op whole. That cannot be done for a factor in a tensor.
    """
    factor = kwargs.get("value", kwargs.get("alpha"))
    if not isinstance(factor, TensorVariable):
        return None
    _require_single_precision(args)
    return rewrite(*args, **kwargs)


def _lerp_each(rewrite: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or not isinstance(args[2], TensorVariable):
        return None
    _require_single_precision(args[0].items)
    return rewrite(function, tx, *args, **kwargs)


def _require_single_precision(operands: Any) -> None:
    if any(isinstance(x, TensorVariable) and x.dtype in _HALVES for x in operands):
        leave_to_eager(
            "A tensor as the factor of a half-precision op",
            "Dynamo would split the op, and round after each step.",
        )


def _full(rewrite: Any, function: Any, tx: Any, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    """Dynamo fills an empty tensor, which has the default dtype and takes on a history."""
    if isinstance(fill_value, TensorVariable):
        if fill_value.requires_grad or fill_value.ndim:
            leave_to_eager("torch.full with a tensor", "Only a plain scalar can be its value.")
        if not (is_given(kwargs, "dtype") or is_given(kwargs, "out")):
            number = dtype_to_type(fill_value.dtype)
            kwargs["dtype"] = ConstantVariable.create(type_to_dtype(number))
    return rewrite(function, tx, size, fill_value, **kwargs)
