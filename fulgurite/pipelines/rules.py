"""Users' rules for `decompose` and `autodiff`. Unlike ours, what they return is checked."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from xdsl.dialects.builtin import ModuleOp

from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.custom.gradients import UserRule, tie
from fulgurite.dialects.torch.custom.kernels import KernelOp
from fulgurite.dialects.torch.decompositions.base import DECOMPOSITIONS, Declined, Decomposition
from fulgurite.ir import functions
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported, require
from fulgurite.ir.operator import GRADIENTS, Operator, Rule
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType, can_have_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.editing import operators_for
from fulgurite.pipelines.decorators import define_pass
from fulgurite.runtime.functions import flatten

_defined = 0


def count_defined() -> int:
    """Changes with each new rule for the process, which compiled code has yet to follow."""
    return _defined


def _note_defined(operators: Sequence[Operator]) -> None:
    global _defined
    # Compiled code holds no op of a kernel that has only now been defined.
    _defined += not all(isinstance(each, KernelOp) for each in operators)


def decomposition(
    *operators: Operator | str, exact_gradient: bool = False
) -> Callable[[Rule], Rule]:
    """Let `decompose` use `rule(out, *arguments)`, which spells an op in `prim` ops.

    `out` is the type of the result, or a tuple of several. The rule returns a value for each,
    which is cast and broadcast to it, or None to leave the op. With `exact_gradient` it also
    applies before `autodiff`.
    """
    wanted = operators_for("decomposition", operators)

    def register(rule: Rule) -> Rule:
        for operator in wanted:
            checked = functools.partial(_decompose, rule, operator)
            DECOMPOSITIONS[operator.name] = Decomposition(checked, exact_gradient, False)
        _note_defined(wanted)
        return rule

    return register


def gradient(
    *operators: Operator | str,
    scope: Literal["process", "pipeline"] = "process",
    keeps_values: bool = False,
) -> Callable[[Rule], Any]:
    """Let `autodiff` use `rule(grad, out, *arguments)`, which returns the arguments' gradients.

    It returns one for each argument up to the last float tensor; None says that there is none.
    With several results, `grad` and `out` are tuples, in which a missing gradient is None.
    Broadcast dimensions are summed and dtypes restored afterwards.

    With `scope="pipeline"` the result is a pass, and the rule holds for the ops that it finds.
    `keeps_values` promises PyTorch's own gradient, so that eager may stand in.
    """
    wanted = operators_for("gradient", operators)
    if scope not in ("process", "pipeline"):
        raise ValueError(f"the scope of a rule is 'process' or 'pipeline', got {scope!r}")

    def register(rule: Rule) -> Any:
        name = re.sub(r"\W", "", getattr(rule, "__name__", ""), flags=re.ASCII) or "_"
        rules = [
            UserRule(name, each, functools.partial(_differentiate, rule, each), keeps_values)
            for each in wanted
        ]
        if scope == "pipeline":
            return define_pass(rule, functools.partial(_apply, rules), keeps_values=keeps_values)
        GRADIENTS.update({each.operator.name: each for each in rules})
        _note_defined(wanted)
        return rule

    return register


def _apply(rules: Sequence[UserRule], module: ModuleOp) -> None:
    if any(op.operator is autograd.call for op in functions.bodies(module)):
        raise PassFailed("a gradient rule has to come before autodiff")
    tie(module, rules)


def _call(rule: Rule, what: str, *arguments: Any) -> Any:
    try:
        return rule(*arguments)
    except Unsupported as error:
        # As it is, it would send the graph to eager without a word.
        raise PassFailed(f"{what} gave up: {error}") from error


def _broadcasts(small: Shape, large: Shape) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a == 1 or shape_env().equal(a, b) for a, b in pairs)


def _decompose(rule: Rule, operator: Operator, out: Any, *arguments: Any) -> Sequence[Value]:
    what = f"the decomposition of {operator.name}"
    if (made := _call(rule, what, out, *arguments)) is None:
        raise Declined
    values, types = flatten(made), flatten(out)
    require(len(values) == len(types), f"{what} needs {len(types)} values, got {len(values)}")
    for value, type in zip(values, types, strict=True):
        if isinstance(type, TensorType):
            fits = is_tensor(value) and _broadcasts(value.shape, type.shape)
            require(fits, f"{what} gives {value!r}, not {type}")
    return values


def _differentiate(rule: Rule, operator: Operator, grad: Any, out: Any, *arguments: Any) -> Any:
    grads = _call(rule, f"the gradient of {operator.name}", grad, out, *arguments)
    if grads is NotImplemented and isinstance(operator, Aten):
        return grads
    if not isinstance(grads, Value | tuple | list):
        raise InvalidIR(f"the rule must return a gradient for each argument, got {grads!r}")
    grads = (grads,) if isinstance(grads, Value) else tuple(grads)
    for index, (parameter, argument) in enumerate(zip(operator.parameters, arguments, strict=True)):
        primals = flatten(argument)
        if not any(is_tensor(x) and can_have_grad(x.dtype) for x in primals):
            continue
        missing = (
            f"the rule gives nothing for '{parameter.name}'; return None if it has no gradient"
        )
        require(index < len(grads), missing)
        if grads[index] is None:
            continue
        shares = flatten(grads[index])
        require(len(shares) == len(primals), f"'{parameter.name}' needs {len(primals)} gradients")
        for share, primal in zip(shares, primals, strict=True):
            if share is not None and is_tensor(primal):
                fits = is_tensor(share) and _broadcasts(primal.shape, share.shape)
                require(fits, f"the rule gives {share!r} for '{parameter.name}', a {primal}")
    return grads
