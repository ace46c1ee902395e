"""Users' rules. Eager does not know a gradient rule, so that is tied to its ops."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from xdsl.dialects.builtin import ModuleOp

from fulgurite.capture.expansions import captured_operators, require_whole
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.custom.gradients import UserRule, tie
from fulgurite.ir import transforms
from fulgurite.ir.defined import note_defined
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.foreign import Foreign
from fulgurite.ir.operator import GRADIENTS, Operator, Rule, checked_gradient
from fulgurite.passes.transforms.rewriting import is_users
from fulgurite.pipelines.decorators import define_pass


def gradient(
    *operators: Operator | str,
    scope: Literal["process", "pipeline"] = "process",
    keeps_values: bool = False,
    changes_values: bool = False,
) -> Callable[[Rule], Any]:
    """Let `autodiff` use `rule(grad, out, *arguments)`, which returns the arguments' gradients.

    It returns one for each argument up to the last float tensor; None says that there is none.
    With several results, `grad` and `out` are tuples, in which a missing gradient is None.
    Broadcast dimensions are summed and dtypes restored afterwards.

    With `scope="pipeline"` the result is a pass, and the rule holds for the ops that it finds.
    `keeps_values` promises PyTorch's own gradient, so that eager may stand in. For a pass,
    `changes_values` lets checking go on from the new gradients.
    """
    wanted = captured_operators("gradient", operators)
    if scope not in ("process", "pipeline"):
        raise ValueError(f"the scope of a rule is 'process' or 'pipeline', got {scope!r}")
    if changes_values and scope != "pipeline":
        raise ValueError("only a pass can declare changes_values; give the rule scope='pipeline'")

    if scope == "pipeline" and (own := [op for op in wanted if isinstance(op, Foreign)]):
        raise ValueError(f"{own[0].name} has one gradient rule for the process; leave out `scope`")

    def register(rule: Rule) -> Any:
        name = re.sub(r"\W", "", getattr(rule, "__name__", ""), flags=re.ASCII) or "_"
        rules = [UserRule(name, op, checked_gradient(op, rule), keeps_values) for op in wanted]
        if scope == "pipeline":
            apply = functools.partial(_apply, rules)
            return define_pass(
                rule, apply, keeps_values=keeps_values, changes_values=changes_values
            )
        GRADIENTS.update({made.operator.name: made for made in rules})
        note_defined(op.name for op in wanted)
        return rule

    return register


def _apply(rules: Sequence[UserRule], module: ModuleOp) -> None:
    if autograd.is_differentiated(module):
        raise PassFailed("a gradient rule has to come before autodiff")
    require_whole(module, [rule.operator for rule in rules if not rule.keeps_values])
    tie(module, rules)


def tangent(*operators: Operator | str) -> Callable[[Rule], Rule]:
    """Let `jvp` use `rule(tangent_of, out, *arguments)` for an op of yours.

    `tangent_of(argument)` is a value, or None where the tangent is zero. The rule returns the
    tangent of each result, or None. With several results, `out` is a tuple. A tangent is broadcast
    and converted afterwards. With `NotImplemented`, the JVP is derived from the gradient rule.
    """
    return transforms.tangent(*_own_operators("tangent", operators))


def batching(*operators: Operator | str) -> Callable[[Rule], Rule]:
    """Let `vmap` use `rule(batch, *arguments)` for an op of yours, instead of a loop.

    An argument that is `in batch` has `batch.size` examples along its first dimension, and
    `batch.of(argument)` repeats any other. The rule returns each result with the examples first, or
    `NotImplemented`.
    """
    return transforms.batching(*_own_operators("batching", operators))


def _own_operators(decorator: str, given: Sequence[Operator | str]) -> list[Operator]:
    operators = captured_operators(decorator, given)
    if built_in := [operator for operator in operators if not is_users(operator)]:
        raise ValueError(
            f"{decorator} is for ops that you define, but {built_in[0].name} is built in; "
            "to change its derivative, give it a gradient rule, which jvp and vmap follow"
        )
    return operators
