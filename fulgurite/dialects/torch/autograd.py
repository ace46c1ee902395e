"""Ops that say how gradients flow."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fulgurite.dialects.torch.aten import aten, view
from fulgurite.dialects.torch.grad import requires_grad
from fulgurite.ir import functions
from fulgurite.ir.builder import shape_env
from fulgurite.ir.calls import callee
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.interfaces import fold
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Effect, Op, Parameter, producer
from fulgurite.ir.op_verifier import format_types, verifier
from fulgurite.ir.operator import Operator, gradient, operator
from fulgurite.ir.sizes import Shape
from fulgurite.ir.transforms import TangentOf, batched_alike, tangent
from fulgurite.ir.types import (
    TapeType,
    TensorType,
    has_grad,
    is_static,
    tensor_type,
    without_grad,
)
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import links
from fulgurite.runtime.links import linked_alias


def detach(x: Value) -> Value:
    """`x` without `grad`. This is all that `no_grad` means in the IR."""
    if not x.grad:
        return x
    if (source := producer(x)) is not None and source.operator is with_data:
        return detach(source.argument("new"))
    return aten("detach").emit([x], [x.type.replace(grad=False)]).values[0]


def undetached(x: SSAValue) -> SSAValue:
    source = producer(x)
    return source.operands[0] if source and source.operator is aten("detach") else x


@operator("torch.history", linked_alias)
def history(x: Value) -> TensorType:
    """Leads gradients to where `x` comes from now, even after a tracked write to `x`."""
    require(is_tensor(x), f"needs a tensor, got {x}")
    return x.type


@operator("torch.with_data", lambda old, new: links.with_data(old, new.clone()))
def with_data(old: Value, new: Value) -> TensorType:
    """The value of `new`, with the gradient going to `old`: a write that autograd did not see."""
    require(is_tensor(old) and is_tensor(new), "needs two tensors")
    require(old.type.data[:3] == new.type.data[:3], f"needs equal types, got {old} and {new}")
    return old.type


@gradient(with_data)
def _(grad: Value, out: Value, old: Value, new: Value) -> tuple[Value, None]:
    return grad, None


@tangent(with_data)
def _(tangent_of: TangentOf, out: Value, old: Value, new: Value) -> Value | None:
    return tangent_of(old)


batched_alike(with_data)


@fold(with_data)
def _no_history(op: Op, old: Value, new: Value) -> Value | None:
    return None if old.grad or new.grad else new


@operator("torch.carrier", links.carrier, has_identity=True)
def carrier(shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorType:
    """Zeros that take the memory of one element. It is there to be given a cotangent."""
    return tensor_type(shape, dtype, device)


# Runs a function with autograd off: its arguments and results have no `grad`.
call = Operator(
    "torch.call", (Parameter("callee"), Parameter("arguments")), None, None, Effect.OBSERVABLE
)


@operator("torch.tape", effect=Effect.OBSERVABLE)
def tape(reference: FunctionRef, arguments: Sequence[Value], outdated: bool = False) -> TapeType:
    """Keeps the arguments and the generator's state, if a node needs `reference` to run later.

    It is `outdated` once a pass has changed what forward or backward computes.
    """
    return TapeType()


# One autograd node. Its results are `outputs` with `grad`; an output of `none` has no data, and
# only carries gradients to this node from later ones. `backward` takes `saved` and a gradient for
# each result, and returns one for each of `inputs`.
#
# A gradient that is itself to be differentiated comes from `tape` instead. Starting at `at`, its
# function returns this node's results and then its inputs. `own_results` has the positions of the
# results that eager's backward would read. If the tape is outdated, the function `vjp` is used.
#
# With `residuals`, the node needs nothing that the tape keeps. They are positions among the
# arguments and then the results of its function. Their values are `saved`, or else what the
# function `recovery` makes of that.
#
# Without a tape it is a custom Function, and `vjp` is its backward as that runs with grad mode on.
# It takes `saved`, the `own_results` and the gradients, each with its history.
attach = Operator(
    "torch.attach",
    (
        *map(Parameter, ("backward", "outputs", "inputs", "saved")),
        Parameter("tape", None),
        Parameter("at", 0),
        Parameter("own_results", ()),
        Parameter("vjp", None),
        Parameter("residuals", None),
        Parameter("recovery", None),
    ),
    None,
)


# On @main: it holds the ops of a step's forward and backward.
MERGED = "torch.merged"


def is_differentiated(module: ModuleOp) -> bool:
    """Whether `autodiff` has emitted a backward."""
    is_merged = any(MERGED in func.attributes for func in functions.functions(module))
    return is_merged or any(op.operator is call for op in functions.bodies(module))


# On the backward of a custom Function.
ONCE_DIFFERENTIABLE = "torch.once_differentiable"


def copy_without_gradients(
    ops: Iterable[Operation], block: Block, mapping: dict[SSAValue, SSAValue]
) -> None:
    """Append `ops` with no `grad` in their types, leaving out those that only steer gradients."""
    for op in ops:
        operator = op.operator if isinstance(op, Op) else None
        if operator is attach:
            values = [mapping[output.ssa] for output in cast(Op, op).argument("outputs")]
        elif operator in (with_data, requires_grad, aten("detach")):
            values = [mapping[op.operands[-1]]]
        else:
            copy = op.create(
                operands=[mapping[operand] for operand in op.operands],
                result_types=[without_grad(type) for type in op.result_types],
                properties=op.properties,
                attributes=op.attributes,
                location=op.location,
                regions=[region.clone() for region in op.regions],
            )
            block.add_op(copy)
            values = copy.results
        mapping.update(zip(op.results, values, strict=True))


def fit_gradient(grad: Value, primal: TensorType) -> Value:
    """Sum what was broadcast and restore the dtype, as PyTorch's engine does after each formula."""
    added = grad.ndim - len(primal.shape)
    pairs = enumerate(zip(grad.shape[added:], primal.shape, strict=True), added)
    dims = [
        *range(added),
        *(dim for dim, (a, b) in pairs if a != b and (b == 1 or not shape_env().equal(a, b))),
    ]
    if dims:
        shape = [1 if dim in dims else size for dim, size in enumerate(grad.shape)]
        arguments = [grad, dims, True, None]
        (grad,) = aten("sum.dim_IntList").emit(arguments, [grad.type.replace(shape=shape)]).values
    if grad.dtype.is_complex and not primal.dtype.is_complex:
        grad = aten("select.int")(aten("view_as_real")(grad), -1, 0)
    if (grad.dtype, grad.device) != (primal.dtype, primal.device):
        grad = aten("_to_copy")(grad, dtype=primal.dtype, device=primal.device)
    return view(grad, primal.shape)


def _types(values: Any, what: str) -> list[Attribute]:
    if not isinstance(values, tuple):
        raise InvalidIR(f"{what} must be a list of values")
    for value in values:
        if not isinstance(value, Value) or is_static(value.ssa.type):
            raise InvalidIR(f"{what} holds {value}, but static scalars are never passed on")
    return [value.ssa.type for value in values]


def _match(
    func: FuncOp, verb: str, actual: Sequence[Attribute], wanted: Sequence[Attribute]
) -> None:
    if list(actual) == list(wanted):
        return
    name = f"@{func.sym_name.data}"
    if len(actual) != len(wanted):
        raise InvalidIR(f"{name} {verb} {len(actual)} values, not {len(wanted)}")
    index = next(index for index, (a, b) in enumerate(zip(actual, wanted, strict=True)) if a != b)
    raise InvalidIR(f"{name} {verb} {actual[index]} at position {index}, not {wanted[index]}")


def _require_in_main(op: Op) -> None:
    func = op.parent_op()
    in_main = isinstance(func, FuncOp) and func.sym_name.data == "main"
    require(in_main and op.literals[0] != FunctionRef("main"), f"only @main can use {op.name}")


@verifier(call)
def _(op: Op, module: ModuleOp) -> None:
    func = callee(op, module)
    _require_in_main(op)
    given = _types(op.argument("arguments"), "the arguments of torch.call")
    _match(func, "takes", func.function_type.inputs.data, list(map(without_grad, given)))
    _match(func, "returns", func.function_type.outputs.data, op.result_types)


@verifier(tape)
def _(op: Op, module: ModuleOp) -> None:
    func = callee(op, module)
    _require_in_main(op)
    given = _types(op.argument("arguments"), "the arguments of torch.tape")
    _match(func, "takes", func.function_type.inputs.data, given)


def _verify_residuals(
    positions: Any, reference: FuncOp, saved: Sequence[Attribute], name: Any, module: ModuleOp
) -> None:
    types = (*reference.function_type.inputs, *reference.function_type.outputs)
    if not isinstance(positions, tuple) or not all(at in range(len(types)) for at in positions):
        raise InvalidIR(f"residuals needs positions in @{reference.sym_name.data}, got {positions}")
    wanted = [without_grad(types[at]) for at in positions]
    if name is None:
        require(wanted == list(saved), "without a recovery, the residuals have to be what is saved")
        return
    require(isinstance(name, FunctionRef), "recovery needs a function")
    recovery = functions.lookup(module, name.name)
    _match(recovery, "takes", recovery.function_type.inputs.data, saved)
    _match(recovery, "returns", recovery.function_type.outputs.data, wanted)


@verifier(attach)
def _(op: Op, module: ModuleOp) -> None:
    backward = callee(op, module)
    _, outputs, inputs, saved, recording, index, own_results, vjp, residuals, recovery = (
        op.arguments
    )
    results, inputs = list(op.result_types), _types(inputs, "the inputs of torch.attach")
    require(all(map(has_grad, (*results, *inputs))), "torch.attach joins only tensors with grad")
    require(len(outputs) == len(results), "torch.attach needs one output a result")
    cotangents = list(map(without_grad, results))
    for output, type in zip(outputs, cotangents, strict=True):
        if output is not None and _types((output,), "an output") != [type]:
            raise InvalidIR(f"torch.attach needs an output of {type}, got {output}")
    saved = list(map(without_grad, _types(saved, "what forward saves")))
    _match(backward, "takes", backward.function_type.inputs.data, saved + cotangents)
    gradients = list(map(without_grad, inputs))
    _match(backward, "returns", backward.function_type.outputs.data, gradients)
    are_results = all(position in range(len(results)) for position in own_results)
    require(are_results, f"own_results needs positions of results, got {own_results}")
    if recording is None and vjp is not None:
        func = functions.lookup(module, vjp.name)
        taken = [*saved, *(cotangents[position] for position in own_results), *cotangents]
        _match(func, "takes", list(map(without_grad, func.function_type.inputs)), taken)
        _match(func, "returns", list(map(without_grad, func.function_type.outputs)), gradients)
    if recording is not None:
        source = recording.ssa.owner
        if not isinstance(source, Op) or source.operator is not tape:
            raise InvalidIR(f"torch.attach needs a tape, got {format_types([recording.ssa.type])}")
        reference, wanted = callee(source, module), results + inputs
        returned = reference.function_type.outputs.data[index:]
        _match(reference, "returns", returned[: len(wanted)], wanted)
        if residuals is not None:
            _verify_residuals(residuals, reference, saved, recovery, module)
        if vjp is not None:
            joint = functions.lookup(module, vjp.name)
            taken = [*reference.function_type.inputs.data, *inputs, *results]
            _match(joint, "takes", joint.function_type.inputs.data, taken)
            given = list(map(without_grad, joint.function_type.outputs.data))
            _match(joint, "returns", given, cotangents + gradients)
