"""Where a user's gradient rule holds. Eager does not know it, so it is tied to its ops."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from xdsl.dialects.builtin import ModuleOp

from fulgurite.capture.expansions import captured_operators, require_whole
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.custom.gradients import UserRule, tie
from fulgurite.ir import functions
from fulgurite.ir.defined import note_defined
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.foreign import Foreign
from fulgurite.ir.operator import GRADIENTS, Operator, Rule, checked_gradient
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
    if any(op.operator is autograd.call for op in functions.bodies(module)):
        raise PassFailed("a gradient rule has to come before autodiff")
    require_whole(module, [rule.operator for rule in rules if not rule.keeps_values])
    tie(module, rules)
