"""Where values become tensors that the caller can see: results, writes and aliases."""

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from fulgurite.dialects.torch.aten import Aten, find
from fulgurite.ir import sizes
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.functions import body, users
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Effect, Op, Parameter, producer
from fulgurite.ir.op_verifier import verifier
from fulgurite.ir.operator import Operator, gradient, operator
from fulgurite.ir.transforms import Batch, batched_alike, batching, linear
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import memory, ops
from fulgurite.torch_internals import hooks


@operator("torch.result", memory.as_result, has_identity=True)
def result(
    x: Value, strides: Strides | None = None, saved: bool = False, inference: bool = False
) -> TensorType:
    """`x` as a tensor that shares memory with no argument and no other result.

    Only with `saved` may backward hold that memory, as eager's would. With `inference`
    it is an inference tensor.
    """
    require(is_tensor(x), f"needs a tensor, got {x}")
    require(strides is None or len(strides) == x.ndim, f"needs {x.ndim} strides, got {strides}")
    return x.type


@gradient(result)
def _(grad: Value, out: Value, *_: Any) -> Value:
    return grad


linear(result)


@batching(result)
def _(batch: Batch, x: Value, strides: Strides | None, *flags: bool) -> Value:
    outermost = sizes.product(x.shape[1:]) or 1
    return result(x, None if strides is None else (outermost, *strides), *flags)


@operator("torch.write_back", ops.write_back, effect=Effect.OBSERVABLE)
def write_back(
    target: Value, new: Value, tracked: bool = False, hidden: bool = False
) -> TensorType:
    """Overwrite an argument of @main, and give it back.

    Autograd sees a `tracked` write. A `hidden` one does not even change the version counter.
    """
    require(is_tensor(target) and is_tensor(new), "needs two tensors")
    require(target.type.data[:3] == new.type.data[:3], f"cannot put {new} into {target}")
    require(tracked or not new.grad, f"drops the gradient of {new} unless it is tracked")
    return target.type.replace(grad=target.grad or new.grad)


def is_plain_write(op: Operation) -> bool:
    return isinstance(op, Op) and op.operator is write_back and not any(op.literals[2:])


def result_written(value: SSAValue) -> Operation | None:
    """Its `torch.result`, if a plain write is all that is done with that."""
    for result in (user for user in users(value) if user.name == "torch.result"):
        readers = list(users(result.results[0]))
        if len(readers) == 1 and is_plain_write(readers[0]):
            return result
    return None


def destination_of(value: SSAValue) -> SSAValue | None:
    """The argument that a value replaces, if a plain write is all that is done with it outside."""
    result = result_written(value)
    return result and next(users(result.results[0])).operands[0]


def _view_operator(name: str) -> Aten:
    view = find(f"torch.{name}") if isinstance(name, str) else None
    if not isinstance(view, Aten) or not view.is_view or view.written:
        raise InvalidIR(f"needs the name of an ATen view, got {name!r}")
    return view


# A real view of an argument or a result: `item` picks one of several, and a `tracked` one is
# made with grad enabled. Unlike the ATen op of that name, it depends on the layout of its base.
# `same` is the value that stood for it inside, so that `autodiff` can lead gradients through it.
alias = Operator(
    "torch.alias",
    (
        *map(Parameter, ("base", "view")),
        Parameter("arguments", ()),
        Parameter("item", None),
        Parameter("tracked", True),
        Parameter("same", None),
    ),
    None,
    ops.alias,
    Effect.OBSERVABLE,
    is_view=True,
)


@operator("torch.set_grad_enabled", effect=Effect.OBSERVABLE)
def set_grad_enabled(enabled: bool) -> Sequence[Attribute]:
    """The grad mode that the caller is left in."""
    return ()


@operator("torch.hook_site", hooks.hook_site, effect=Effect.OBSERVABLE)
def hook_site(tensors: Sequence[Value], on_node: bool = False) -> TensorType:
    """An empty tensor, by which the caller puts backward hooks on a value that it is not given.

    With `on_node` they are for all the results of one op together. `autodiff` ends a node there.
    """
    are_tensors = isinstance(tensors, tuple | list) and all(map(is_tensor, tensors))
    require(are_tensors and len(tensors) > 0, "needs a list of tensors")
    require(on_node or len(tensors) == 1, "takes several tensors only with on_node")
    return tensor_type((0,), torch.float32, torch.device("cpu"))


def sites_of(value: SSAValue) -> list[Op]:
    return [op for op in users(value) if isinstance(op, Op) and op.operator is hook_site]


@operator("torch.evaluate", ops.evaluate, effect=Effect.OBSERVABLE)
def evaluate(x: Value) -> Sequence[Attribute]:
    """Keeps a value that nothing uses, since computing it may raise an error."""
    return ()


batched_alike(evaluate)


def is_epilogue(op: Operation) -> bool:
    """Whether an op belongs at the end of @main, after everything has been computed."""
    return isinstance(op, Op) and op.operator in (write_back, alias, set_grad_enabled, hook_site)


def computation(func: FuncOp) -> list[Op]:
    """The ops of a function, without its epilogue."""
    return [op for op in body(func) if not is_epilogue(op)]


# These compute nothing, and a node may need a view or a written argument as its input.
_FREE = ("torch.attach", "torch.constant")


def _verify_placement(op: Op, module: ModuleOp) -> None:
    func = op.parent_op()
    in_main = isinstance(func, FuncOp) and func.sym_name.data == "main"
    after = op.next_op
    at_end = after is not None and (
        after.next_op is None or is_epilogue(after) or after.name in _FREE
    )
    require(in_main and at_end, f"{op.name} belongs at the end of @main, after all computation")


verifier(set_grad_enabled)(_verify_placement)
verifier(hook_site)(_verify_placement)


@verifier(write_back)
def _(op: Op, module: ModuleOp) -> None:
    _verify_placement(op, module)
    require(
        op.operands and isinstance(op.operands[0], BlockArgument),
        "torch.write_back writes only to an argument",
    )


@verifier(alias)
def _(op: Op, module: ModuleOp) -> None:
    _verify_placement(op, module)
    base, view, _, _, tracked, _ = op.arguments
    _view_operator(view)
    require(is_tensor(base) and len(op.results) == 1, "torch.alias takes and gives one tensor")
    require(not op.values[0].grad or (base.grad and tracked), "no gradient reaches torch.alias")
    source = producer(base)
    visible = source is None or source.operator is result or is_epilogue(source)
    from_autodiff = source is not None and source.name in ("torch.call", "torch.attach")
    require(visible or from_autodiff, "torch.alias needs an argument or a torch.result as its base")
