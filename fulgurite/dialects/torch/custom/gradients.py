"""Ties a user's gradient rule to the ops that it is for.

A tied op is one of `rule.*`. It computes what the original does, but no pass takes it for that,
and PyTorch's autograd differentiates it by the rule. So the rule also holds in `@reference`.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.custom.kernels import KernelOp, run_with_gradient_rule
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, PassFailed
from fulgurite.ir.foreign import Foreign
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, argument_for, source_line
from fulgurite.ir.operator import GRADIENTS, Operator, Rule
from fulgurite.ir.types import has_grad, is_static, without_grad
from fulgurite.ir.value import OPERATORS, Value
from fulgurite.runtime.functions import flatten

# On a module: the ops that a `torch.func` transform has differentiated while it was captured.
DIFFERENTIATED, _ANY = "torch.differentiated", "*"


@attrs.frozen(eq=False)
class UserRule:
    name: str
    operator: Operator
    rule: Rule
    keeps_values: bool
    tied: "Tied" = attrs.field(
        init=False, default=attrs.Factory(lambda self: self._define_tied(), takes_self=True)
    )

    def __call__(self, *arguments: Any) -> Any:
        return self.rule(*arguments)

    def _define_tied(self) -> "Tied":
        original = self.operator
        stem = f"rule.{self.name}.{original.name.removeprefix('torch.')}"
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))

        def run(arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
            assert original.impl is not None
            return tuple(result.detach() for result in flatten(original.impl(*arguments)))

        tied = Tied(
            next(name for name in names if name not in OPERATORS),
            original.parameters,
            original.infer,
            lambda *arguments: run_with_gradient_rule(tied, run, arguments),
            effect=original.effect,
            infers_slowly=original.infers_slowly,
            original=original,
            keeps_values=self.keeps_values,
        )
        GRADIENTS[tied.name] = self.rule
        return tied


@attrs.frozen(eq=False, slots=False, repr=False)
class Tied(Operator):
    original: Operator = attrs.field(kw_only=True)
    keeps_values: bool = attrs.field(kw_only=True)

    def effect_of(self, op: Op) -> Any:
        return self.original.effect_of(op)


def rules_of_the_process() -> list[UserRule]:
    """Those that eager does not know. A kernel's or a foreign op has its rule wherever it runs."""
    rules = (rule for rule in GRADIENTS.values() if isinstance(rule, UserRule))
    return [rule for rule in rules if not isinstance(rule.operator, KernelOp | Foreign)]


def note_differentiated(builder: Builder, names: Iterable[str | None]) -> None:
    """`names` are those of autograd's nodes, such as `LogSoftmax`. None stands for any op."""
    known = {*_differentiated(builder.module), *(_letters(name or _ANY) for name in names)}
    builder.module.attributes[DIFFERENTIATED] = LiteralAttr.of(tuple(sorted(known)))


def _differentiated(module: ModuleOp) -> Sequence[str]:
    names = layouts.stated(module.attributes.get(DIFFERENTIATED))
    return names if isinstance(names, tuple) else ()


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _require_not_passed_over(module: ModuleOp, rule: UserRule) -> None:
    if isinstance(rule.operator, Aten) and not rule.keeps_values:
        name = rule.operator.short_name.partition(".")[0]
        if not {_letters(name), _ANY}.isdisjoint(_differentiated(module)):
            raise PassFailed(
                f"the gradient rule '{rule.name}' for {name} could miss a torch.func.grad, vjp or "
                "jacrev, which has used PyTorch's formula; call torch.autograd.grad instead, or "
                "write the rule as a custom Function"
            )


def tie(module: ModuleOp, rules: Iterable[UserRule]) -> None:
    by_operator = {rule.operator: rule for rule in rules}
    for rule in by_operator.values():
        _require_not_passed_over(module, rule)
    for op in functions.bodies(module):
        rule = by_operator.get(op.operator)
        if rule and _applies(rule, op, module):
            _swap(op, rule.tied)


def untie(module: ModuleOp, rules: Iterable[UserRule] | None = None) -> None:
    """From `rules`, or else from all. What `autodiff` has copied into `@reference` stays tied."""
    tied = None if rules is None else {rule.tied for rule in rules}
    for op in functions.bodies(module):
        if isinstance(op.operator, Tied) and (tied is None or op.operator in tied):
            _swap(op, op.operator.original)


def tied_if_it_differs(op: Op, module: ModuleOp) -> Op:
    """The op, or one in its place. It is tied just if a user's rule changes its gradient."""
    rule = GRADIENTS.get(op.name)
    if isinstance(op.operator, Tied):
        return _swap(op, op.operator.original) if op.operator.keeps_values else op
    if not isinstance(rule, UserRule) or rule.keeps_values or rule not in rules_of_the_process():
        return op
    return _swap(op, rule.tied) if _applies(rule, op, module) else op


def _applies(rule: UserRule, op: Op, module: ModuleOp) -> bool:
    return any(map(has_grad, op.result_types)) and not _declines(rule, op, module)


def _declines(rule: UserRule, op: Op, module: ModuleOp) -> bool:
    """Whether the rule leaves this op to PyTorch's formula."""
    if not isinstance(op.operator, Aten):
        return False
    block = Block()

    def placeholder(value: Any) -> Any:
        if is_static(value.type):
            return argument_for(value)
        return Value(block.insert_arg(without_grad(value.type), len(block.args)))

    outs = tuple(map(placeholder, op.results))
    grads = tuple(placeholder(y) if has_grad(y.type) else None for y in op.results)
    leading = (grads[0], outs[0]) if len(outs) == 1 else (grads, outs)
    try:
        with Builder(module, block):
            return rule(*leading, *op.substitute(placeholder)) is NotImplemented
    except InvalidIR as error:
        raise InvalidIR(f"{source_line(op)}: in the gradient of {op.name}, {error}") from None


def _swap(op: Op, operator: Operator) -> Op:
    swapped = operator.op_class.create(
        operands=op.operands,
        result_types=op.result_types,
        properties=dict(op.properties),
        attributes=dict(op.attributes),
    )
    swapped.location = op.location
    assert op.parent is not None
    op.parent.insert_op_before(swapped, op)
    functions.replace_op(op, swapped.results)
    return swapped
