"""An operator: the name, parameters, type rule and implementation that its ops share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import attrs
from xdsl.ir import Attribute, OpTraits, SSAValue
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator, OpTrait

from fulgurite.ir import sizes
from fulgurite.ir.builder import current_builder
from fulgurite.ir.errors import InvalidIR, Unsupported
from fulgurite.ir.literals import OPERAND, LiteralAttr, is_literal
from fulgurite.ir.op import REQUIRED, Effect, Op, Parameter, effect_of_region
from fulgurite.ir.rules import call_rule, checked_cotangents
from fulgurite.ir.traits import EffectOfOp
from fulgurite.ir.value import OPERATORS, Value

Rule = Callable[..., Any]


@attrs.frozen(eq=False, slots=False, repr=False)
class Operator:
    """Calling it emits an op through the current builder and returns its result or results."""

    name: str
    parameters: tuple[Parameter, ...]
    # From the arguments to the result type or types. None if the op has to state them.
    infer: Rule | None
    # The same arguments as tensors and numbers, computed with PyTorch.
    impl: Rule | None = None
    effect: Effect = Effect.NONE
    # The results may share the storage of the first operand.
    is_view: bool = False
    # The caller can tell the results of two equal ops apart, so those are never merged.
    has_identity: bool = False
    variadic: bool = False
    # How many regions follow it. Each has one block.
    regions: int = 0
    # Whether those blocks see only their own arguments, and not the values around the op.
    isolated: bool = True
    is_terminator: bool = False
    # It stands beside the functions of a module, and its first argument is its name.
    is_symbol: bool = False
    infers_slowly: bool = False
    # The class whose `print` and `parse` its ops use.
    syntax: type[Op] = Op
    # Whether PyTorch can differentiate it where we have no rule.
    has_autograd_formula: ClassVar[bool] = False

    def __attrs_post_init__(self) -> None:
        OPERATORS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: index for index, parameter in enumerate(self.parameters)}

    @cached_property
    def op_class(self) -> type[Op]:
        wanted: dict[OpTrait, bool] = {
            EffectOfOp(): True,
            NoTerminator(): self.regions > 0,  # An op that needs one checks that itself.
            IsolatedFromAbove(): self.regions > 0 and self.isolated,
            IsTerminator(): self.is_terminator,
        }
        traits = OpTraits(lambda: tuple(trait for trait, has in wanted.items() if has))
        return type(
            self.name, (self.syntax,), {"name": self.name, "operator": self, "traits": traits}
        )

    def effect_of(self, op: Op) -> Effect:
        """The operator's own effect, or that of an op in the regions if it is stronger."""
        if not op.regions:
            return self.effect
        return max(self.effect, *map(effect_of_region, op.regions))

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """One argument a parameter, with defaults filled in."""
        if self.variadic:
            if named:
                raise InvalidIR(f"{self.name} takes no named arguments")
            return [tuple(positional)]
        if len(positional) > len(self.parameters):
            limit = len(self.parameters)
            raise InvalidIR(f"{self.name} takes {limit} arguments, got {len(positional)}")
        arguments, unused = list(positional), dict(named)
        for name, default, _ in self.parameters[len(positional) :]:
            arguments.append(unused.pop(name, default))
            if arguments[-1] is REQUIRED:
                raise InvalidIR(f"{self.name} needs the argument '{name}'")
        if unused:
            raise InvalidIR(f"{self.name} got an unknown or repeated '{next(iter(unused))}'")
        return arguments

    def result_types(self, arguments: Sequence[Any]) -> Sequence[Attribute]:
        if self.infer is None:
            raise InvalidIR(f"{self.name} needs its result types stated")
        try:
            types = self.infer(*(arguments[0] if self.variadic else arguments))
        except InvalidIR as error:
            raise InvalidIR(f"{self.name} {error}") from None
        return (types,) if isinstance(types, Attribute) else types

    def create(self, arguments: Sequence[Any], types: Sequence[Attribute]) -> Op:
        """A detached op."""
        operands: list[SSAValue] = []
        literals = LiteralAttr.of(self._encode(arguments, operands))
        return self.op_class.create(
            operands=operands, result_types=types, properties={"args": literals}
        )

    def emit(self, arguments: Sequence[Any], types: Sequence[Attribute] | None = None) -> Op:
        """Insert an op with one argument a parameter. `types` spares the type rule."""
        if types is None:
            types = self.result_types(arguments)
        arguments = [
            as_operand(argument) if takes_scalar and not _same(argument, default) else argument
            for (_, default, takes_scalar), argument in zip(self.parameters, arguments, strict=True)
        ]
        return current_builder().insert(self.create(arguments, types))

    def __call__(self, *positional: Any, **named: Any) -> Any:
        values = self.emit(self.bind(positional, named)).values
        return values[0] if len(values) == 1 else values

    def _encode(self, argument: Any, operands: list[SSAValue]) -> Any:
        if isinstance(argument, Value):
            operands.append(argument.ssa)
            return OPERAND
        if argument is None or type(argument) is int:
            return argument
        if isinstance(argument, (list, tuple)):
            return tuple([self._encode(item, operands) for item in argument])
        if not is_literal(argument):
            raise Unsupported(f"{self.name} takes a {type(argument).__name__}, which has no text")
        return sizes.normalize(argument)


def _same(argument: Any, default: Any) -> bool:
    return type(argument) is type(default) and argument == default


def as_operand(argument: Any) -> Any:
    if isinstance(argument, Value):
        return argument
    argument = sizes.normalize(argument)
    if sizes.is_symbolic(argument):
        return OPERATORS["torch.size"](argument)
    if isinstance(argument, int | float | complex):
        return OPERATORS["torch.constant"](argument)
    return argument


def parameters_of(rule: Rule, scalars: Sequence[str] = ()) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(name, REQUIRED if p.default is p.empty else p.default, name in scalars)
        for name, p in inspect.signature(rule).parameters.items()
    )


def operator(
    name: str, impl: Rule | None = None, *, scalars: Sequence[str] = (), **options: Any
) -> Callable[[Rule], Operator]:
    """Define an operator by its type rule, whose parameters become the operator's."""

    def define(infer: Rule) -> Operator:
        return Operator(name, parameters_of(infer, scalars), infer, impl, **options)

    return define


GRADIENTS: dict[str, Rule] = {}


def gradient(*operators: Operator) -> Callable[[Rule], Rule]:
    """Register the VJP `rule(grad, out, *arguments)`, as `fulgurite.gradient` describes it."""

    def register(rule: Rule) -> Rule:
        GRADIENTS.update({op.name: checked_gradient(op, rule) for op in operators})
        return rule

    return register


def checked_gradient(operator: Operator, rule: Rule) -> Rule:
    """The rule, giving a tuple that fits the arguments, or `NotImplemented`."""

    def checked(grad: Any, out: Any, *arguments: Any) -> Any:
        grads = call_rule(rule, f"the gradient of {operator.name}", grad, out, *arguments)
        if grads is NotImplemented and operator.has_autograd_formula:
            return grads
        return checked_cotangents(grads, dict(zip(operator.positions, arguments, strict=True)))

    return checked
