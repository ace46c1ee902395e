"""Ops that give their very operand, as `float()` may, or dropout in evaluation mode.

Dynamo makes a new variable for the result, which would have attributes of its own.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import utils, variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, TensorVariable, builder
from torch._ops import HigherOrderOperator

from fulgurite.torch_internals.faithful.flow import OPERATORS
from fulgurite.torch_internals.faithful.patching import Correction, around

_FIRSTS = "fulgurite_firsts"
_ACCESSORS = getattr, hasattr, setattr, delattr
_DROPOUTS = torch.nn.functional.dropout, torch.dropout


def corrections() -> Iterator[Correction]:
    yield around(utils, "run_node", _run_node)
    yield around(builder, "construct_tensor_variable", _construct)
    yield around(InstructionTranslatorBase, "_load_attr", _load)
    yield around(BuiltinVariable, "call_function", _access)
    # Later releases have a class for each.
    for verb in ("Get", "Has", "Set"):
        if kind := getattr(variables.builtin, f"{verb}AttrBuiltinVariable", None):
            yield around(kind, "call_function", _access)


def _run_node(run: Any, output: Any, node: fx.Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    """PyTorch traces a dropout that drops nothing as a copy."""
    result = run(output, node, args, kwargs, *rest)
    is_dropout = any(node.target is dropout for dropout in _DROPOUTS)
    if not is_dropout or _is_in_flow(output.current_tracer):
        return result
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    is_zero = isinstance(p := given.get("p"), int | float) and p == 0
    return given["input"] if is_zero or False in map(given.get, ("training", "train")) else result


def _is_in_flow(tracer: Any) -> bool:
    """Eager has Dynamo trace a branch or a loop too, and so sees the copy there."""
    if tracer is None:
        return False
    return getattr(tracer.source_target, "__name__", "") in OPERATORS or _is_in_flow(tracer.parent)


def _construct(construct: Any, kind: Any, tx: Any, proxy: Any, *rest: Any) -> Any:
    """Notes, for each node, the variable that first stood for its tensor."""
    variable, op = construct(kind, tx, proxy, *rest), proxy.node
    if type(variable) is not TensorVariable:
        return variable
    firsts, fake = vars(tx.output).setdefault(_FIRSTS, {}), _example(op)
    if op.target is operator.getitem and isinstance(_example(op.args[0]), tuple | list):
        op = op.args[0]
    operands = () if isinstance(op.target, HigherOrderOperator) else op.all_input_nodes
    same = (firsts[x] for x in operands if x in firsts and _example(x) is fake)
    firsts[proxy.node] = next(same, variable)
    return variable


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _owner(tx: Any, x: Any, name: str) -> Any:
    """The variable that has the attribute, unless that follows from the fake."""
    if type(x) is not TensorVariable or (name != "grad" and hasattr(torch.Tensor, name)):
        return x
    first = vars(tx.output).get(_FIRSTS, {}).get(x.proxy.node, x)
    return x if first.proxy.node is x.proxy.node else first


def _load(load: Any, tx: Any, name: str) -> Any:
    tx.stack[-1] = _owner(tx, tx.stack[-1], name)
    return load(tx, name)


def _access(call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    accessor = builtin.as_python_constant()
    if accessor not in _ACCESSORS or len(args) < 2 or not args[1].is_python_constant():
        return call(builtin, tx, args, kwargs)
    owner = _owner(tx, args[0], str(args[1].as_python_constant()))
    # Dynamo forgets the attributes of an intermediate that no variable holds any more.
    if accessor is setattr and owner is not args[0] and owner.source is None:
        call(builtin, tx, args, kwargs)
    return call(builtin, tx, [owner, *args[1:]], kwargs)
