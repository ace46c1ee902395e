"""The tensors that a pass can add to a program: constants, parameters, and derived weights."""

from collections.abc import Callable
from typing import Any

import torch
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Region, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.emitting import emit, expression_in_region
from fulgurite.dialects.torch import autograd, boundary, constants, control
from fulgurite.ir import functions, layouts
from fulgurite.ir.binding import current_binding
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Effect, producer
from fulgurite.ir.operator import as_operand
from fulgurite.ir.types import tensor_type, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.arguments import argument_of, arguments


def constant(tensor: torch.Tensor) -> Value:
    """A copy of a tensor, without grad. It is part of the IR and of its text."""
    if not isinstance(tensor, torch.Tensor) or not internals.has_plain_storage(tensor):
        raise PassFailed(f"constant() takes a plain, dense tensor, got {type(tensor).__name__}")
    return constants.written_out(tensor)


def parameter(name: str, initial: torch.Tensor | None = None) -> Value:
    """The model's parameter of this name. If there is none, `initial` becomes one."""
    builder, name = current_builder(), name.removeprefix(".")  # The root module's path is empty.
    main = functions.lookup(builder.module, "main")
    block = builder.place if isinstance(builder.place, Block) else builder.place.parent
    if autograd.is_differentiated(builder.module):
        raise PassFailed(f"the parameter {name} has to be added before autodiff")
    if block is not main.body.block:
        raise PassFailed(f"a call or a region cannot see the parameter {name}; run 'inline' first")
    found = (x for x in arguments(builder.module) if x.kind == "parameter" and x.name == name)
    if (present := next(found, None)) is not None:
        return present.value
    x, grad_mode = current_binding("add a parameter").add_parameter(name, initial)
    # The model may enable grad by itself.
    is_trained = any(y.grad for op in boundary.computation(main) for y in op.values)
    has_grad = x.requires_grad and (grad_mode or is_trained)
    if has_grad and not is_trained:
        raise PassFailed(
            f"no gradient could reach {name}, since nothing in the program requires grad; "
            "leave the model's weights unfrozen, and detach them in the pass instead"
        )
    stated: dict[str, Any] = {functions.PARAMETER: StringAttr(name)}
    if x.stride() != layouts.dense_strides(x.shape):
        stated[layouts.STRIDES] = LiteralAttr.of(x.stride())
    attributes = [*functions.argument_attributes(main), stated]
    arg = main.body.block.insert_arg(
        tensor_type(x.shape, x.dtype, x.device, has_grad), len(main.args)
    )
    arg.name_hint = functions.ssa_name(name)
    main.update_function_type()
    functions.set_argument_attributes(main, attributes)
    return Value(arg)


def derive(function: Callable[..., Any], *weights: Any) -> Any:
    """What a PyTorch function gives for these weights. It runs again only when one has changed.

    A weight is a `Value` that follows from parameters, buffers and constants alone. Numbers,
    also those that change, and None are passed on. If a weight has `grad`, the function's ops run
    at each call instead.
    """
    values = list(dict.fromkeys(x for x in weights if isinstance(x, Value)))
    if not any(x.is_tensor for x in values) or any(x.grad for x in values):
        return emit(function, *weights)
    outer = current_builder()
    sources: list[Value] = []
    block, copies = Block(), dict[SSAValue, SSAValue]()
    with Builder(outer.module, block) as inner:
        inner.provenance = outer.provenance._replace(checkpoint=None, kept=False)
        for x in values:
            _copy_into(block, x, copies, sources)
        given = (Value(copies[x.ssa]) if isinstance(x, Value) else x for x in weights)
        returned = emit(function, *given)
        results = [returned] if isinstance(returned, Value) else list(returned)
        if not all(isinstance(y, Value) and y.is_tensor for y in results):
            raise PassFailed("derive() needs a function that returns a tensor, or a tuple of them")
        control.yield_.emit([results], ())
    functions.erase_dead_ops(block)
    op = constants.derive.emit([sources], [y.type for y in results])
    op.add_region(Region(block))
    return op.values[0] if isinstance(returned, Value) else op.values


def _copy_into(
    block: Block, x: Value, copies: dict[SSAValue, SSAValue], sources: list[Value]
) -> None:
    """Give the region `x`. What has made it of weights, such as autocast's cast, goes in too."""
    if x.ssa in copies:
        return
    op = producer(x)
    if op is None and not x.is_tensor and (number := expression_in_region(x)) is not None:
        copies[x.ssa] = as_operand(number).ssa
        return
    argument = None if op else argument_of(x)
    if constants.is_constant(x.ssa) or (argument and argument.kind != "input"):
        copies[x.ssa] = block.insert_arg(without_grad(x.type), len(block.args))
        return sources.append(x)
    if op is None or op.effect is not Effect.NONE:
        cause = f"the input {argument.name}" if argument else op.name if op else "an activation"
        raise PassFailed(f"derive() takes only weights, but got a value that depends on {cause}")
    for operand in op.operands:
        _copy_into(block, Value(operand), copies, sources)
    autograd.copy_without_gradients([op], block, copies)
