"""New ops that run a user's kernel."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import map_arguments
from fulgurite.dialects.torch.autograd import fit_gradient
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.literals import Literal
from fulgurite.ir.operator import GRADIENTS, Operator, Rule, parameters_of
from fulgurite.ir.rules import call_on_tensors
from fulgurite.ir.types import TensorType, can_have_grad, tensor_type
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime.functions import flatten

_NAME = re.compile(r"(?!(torch|prim|fusion|func|builtin)\.)[A-Za-z]\w*(\.\w+)+", re.ASCII)


class Emittable(Operator):
    """A user's op, which a function that `emit` traces can call on its tensors."""

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if _tensors_in([*positional, *named.values()]):
            return call_on_tensors(self, positional, named)
        return super().__call__(*positional, **named)


class KernelOp(Emittable):
    """An op that only a pass can bring in."""


def kernel_op(name: str, kernel: Rule, *, fresh: bool = False) -> Callable[[Rule], Operator]:
    """Define an op by its type rule, which takes the arguments and returns the result types.

    `kernel` takes the same arguments as contiguous tensors and numbers, and must be a pure
    function of them. Its results are copied, unless `fresh` promises that it keeps no reference
    to them. `grad` is inferred; an op that has it needs a `gradient` rule.
    """
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"name the op in a namespace of your own, as in 'mine.swiglu', not {name!r}"
        )

    def define(type_rule: Rule) -> Operator:
        def infer(*arguments: Any) -> list[TensorType]:
            types = flatten(type_rule(*arguments))
            are_tensors = types and all(isinstance(type, TensorType) for type in types)
            require(are_tensors, f"needs a type rule that returns tensor types, got {types}")
            grad = any(is_tensor(x) and x.grad for x in flatten(arguments))
            return [type.replace(grad=grad) for type in types]

        def impl(*arguments: Any) -> Any:
            return run_with_gradient_rule(operator, _Kernel(operator, kernel, fresh).run, arguments)

        operator = KernelOp(name, parameters_of(type_rule), infer, impl)
        GRADIENTS[name] = _no_gradient
        return operator

    return define


def run_with_gradient_rule(operator: Operator, run: Rule, arguments: Sequence[Any]) -> Any:
    """The results of `run(arguments)`, which autograd differentiates by the operator's rule."""
    tensors = _tensors_in(arguments)
    with torch.no_grad():
        results = run(arguments)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        typed = Literal((list(map(type_of, results)), _map_tensors(type_of, arguments)))
        results = with_backward(results, tensors, functools.partial(_by_rule, operator, typed))
    return results[0] if len(results) == 1 else results


def _no_gradient(*_: Any) -> Any:
    raise InvalidIR("there is no rule; define one with @fulgurite.gradient")


def type_of(x: torch.Tensor) -> TensorType:
    return tensor_type(x.shape, x.dtype, x.device)


def _tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [x for x in flatten(arguments) if isinstance(x, torch.Tensor)]


def _map_tensors(convert: Callable[[torch.Tensor], Any], arguments: Any) -> Any:
    return map_arguments(lambda x: convert(x) if isinstance(x, torch.Tensor) else x, arguments)


def _as_values(typed: Any, block: Block) -> Any:
    """Each tensor type becomes a new argument of the block."""
    if isinstance(typed, tuple | list):
        return tuple([_as_values(item, block) for item in typed])
    is_type = isinstance(typed, TensorType)
    return Value(block.insert_arg(typed, len(block.args))) if is_type else typed


@functools.lru_cache(maxsize=1 << 10)
def _result_types(operator: Operator, typed: Literal) -> Sequence[Any]:
    with Builder(ModuleOp([]), block := Block()):
        return operator.result_types(_as_values(typed.value, block))


@attrs.frozen
class _Kernel:
    operator: Operator
    function: Rule
    fresh: bool

    def run(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        name, given = self.operator.name, _map_tensors(lambda x: x.detach().contiguous(), arguments)
        operands = _tensors_in(given)
        versions = list(map(internals.version_of, operands))
        with torch.no_grad():
            results = flatten(self.function(*given))
        if versions != list(map(internals.version_of, operands)):
            raise RuntimeError(f"the kernel of {name} wrote to an argument; it must be pure")
        # Generated kernels trust the types, and would read past a result that is too small.
        wanted = _result_types(self.operator, Literal(_map_tensors(type_of, given)))
        if (got := _map_tensors(type_of, results)) != list(wanted):
            got, wanted = (", ".join(map(str, types)) for types in (got, wanted))
            raise RuntimeError(
                f"the kernel of {name} returned {got}, but its type rule says {wanted}"
            )
        for index, result in enumerate(results):
            shared = any(internals.shares_storage(result, x) for x in (*operands, *results[:index]))
            is_own = self.fresh and not shared and internals.has_plain_storage(result)
            results[index] = result.detach() if is_own else result.detach().clone()
        return tuple(results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Any, backward: Rule, *inputs: torch.Tensor) -> Any:
        outputs = tuple(result.detach() for result in results)
        ctx.rule = backward
        ctx.save_for_backward(*outputs, *inputs)
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        saved, count = ctx.saved_tensors, len(grads)
        with internals.without_autocast():
            return None, None, *ctx.rule(saved[count:], saved[:count], grads)


def with_backward(results: Any, inputs: Sequence[torch.Tensor], backward: Rule) -> Any:
    """An op's results under PyTorch's autograd: before `autodiff`, and for gradients of gradients.

    `backward(inputs, results, grads)` runs the ops of the gradient rule, which autograd can
    differentiate in turn.
    """
    return _Differentiable.apply(results, backward, *inputs)


def _by_rule(operator: Operator, typed: Literal, inputs: Any, results: Any, grads: Any) -> Any:
    try:
        function = _backward_function(GRADIENTS[operator.name], typed)
    except InvalidIR as error:
        raise InvalidIR(f"in the gradient of {operator.name}, {error}") from None
    return function([*grads, *results, *inputs])


def cotangents_by_value(
    rule: Rule, grads: Sequence[Any], outs: Sequence[Value], arguments: Sequence[Any]
) -> dict[Value, Value]:
    """Emit a gradient rule's ops. `grads` has an entry for each result."""
    grads = tuple(grad if grad and can_have_grad(grad.dtype) else None for grad in grads)
    returned = rule(*((grads[0], outs[0]) if len(outs) == 1 else (grads, outs)), *arguments)
    return {
        x: fit_gradient(cotangent, x.type)
        for argument, given in zip(arguments, returned, strict=False)
        for x, cotangent in zip(flatten(argument), flatten(given), strict=False)
        if is_tensor(x) and cotangent is not None and can_have_grad(x.dtype)
    }


@functools.lru_cache(maxsize=1 << 8)
def _backward_function(rule: Rule, typed: Literal) -> Callable[[list[Any]], list[Any]]:
    """From the results' gradients, the results and the operands to the operands' gradients."""
    results, arguments = typed.value
    with Builder(module := ModuleOp([]), block := Block()):
        grads, outs, arguments = _as_values((results, results, arguments), block)
        found = cotangents_by_value(rule, grads, outs, arguments)
    block.add_op(ReturnOp(*(cotangent.ssa for cotangent in found.values())))
    functions.add_function(module, "backward", block)
    operands = [x for x in flatten(arguments) if is_tensor(x)]

    def run(tensors: list[Any]) -> list[Any]:
        computed = dict(zip(found, _evaluate(block, tensors), strict=True))
        return [computed.get(x) for x in operands]

    return run


def _evaluate(block: Block, arguments: Sequence[Any]) -> list[Any]:
    known: dict[SSAValue, Any] = dict(zip(block.args, arguments, strict=True))
    for op in functions.ops_of(block):
        assert op.operator.impl is not None
        given = op.substitute(known.__getitem__)
        results = op.operator.impl(*(given[0] if op.operator.variadic else given))
        known.update(zip(op.results, flatten(results), strict=True))
    return [known[value] for value in functions.terminator(block).operands]
