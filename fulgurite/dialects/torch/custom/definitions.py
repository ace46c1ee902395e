"""What makes an op of another xDSL dialect one that differentiates, fuses and runs."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, OptionalDef, VariadicDef
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind

from fulgurite.dialects.torch import control
from fulgurite.dialects.torch.custom.kernels import Emittable
from fulgurite.ir import foreign, interfaces
from fulgurite.ir.bodies import Body
from fulgurite.ir.builder import Builder, current_builder, shape_env
from fulgurite.ir.errors import InvalidIR, require, suggest
from fulgurite.ir.op import Effect, Op, argument_for
from fulgurite.ir.op_verifier import type_mismatch
from fulgurite.ir.operator import GRADIENTS, Operator, Rule, as_operand, parameters_of
from fulgurite.ir.registry import require_free
from fulgurite.ir.traits import reaches_the_caller
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.ir.value import OPERATORS, Value
from fulgurite.runtime.functions import flatten


def define_op(
    op_class: type[IRDLOperation],
    impl: Rule | None = None,
    *,
    expansion: Rule | None = None,
    cost: int = 0,
) -> Callable[[Rule], Operator]:
    """Give an op of an xDSL dialect its meaning. It decorates the type rule.

    The rule's parameters name the op's operands, regions, and any of its properties. `impl` takes
    the same arguments as tensors, and `expansion` as values, from which it emits other ops. One of
    the two is enough. `cost` is the number of simple instructions for each element of the first
    result. The op has an effect unless its xDSL traits say that it is pure.
    """
    if not isinstance(op_class, type) or not hasattr(op_class, "get_irdl_definition"):
        raise TypeError(f"define_op takes a class made by irdl_op_definition, got {op_class!r}")
    require_free(op_class.name)
    if impl is None and expansion is None:
        raise ValueError(f"{op_class.name} needs an implementation or an expansion")

    def define(type_rule: Rule) -> Operator:
        parameters = parameters_of(type_rule)
        _check_names(op_class, [parameter.name for parameter in parameters])
        operator = Defined(
            op_class.name, parameters, type_rule, kind=op_class, run=impl, expansion=expansion
        )
        OPERATORS[operator.name] = operator
        GRADIENTS.pop(operator.name, None)
        interfaces.cost.of(operator)(lambda op: cost)
        if op_class.has_trait(MemoryEffect):
            op_class.traits.add_trait(_KeptApart())
        return operator

    return define


def _check_names(op_class: type[IRDLOperation], names: Sequence[str]) -> None:
    definition = op_class.get_irdl_definition()
    needed = [name for name, _ in (*definition.operands, *definition.regions)]
    known = [*needed, *definition.accessor_names]
    if unknown := [name for name in names if name not in known]:
        raise TypeError(f"{op_class.name} has no {unknown[0]!r}; {suggest(unknown[0], known)}")
    if missing := [name for name in needed if name not in names]:
        raise TypeError(f"the type rule of {op_class.name} needs the parameter {missing[0]!r}")


class _KeptApart(MemoryEffect):
    """Like our own ops, it is not merged where that would join two histories or two results."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        inside = (inner for region in op.regions for block in region.blocks for inner in block.ops)
        if not all(map(foreign.is_pure, inside)):
            return {EffectInstance(MemoryEffectKind.WRITE)}
        if any(map(has_grad, op.result_types)) or op.regions or reaches_the_caller(op):
            return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}
        return set()


@attrs.frozen(eq=False, slots=False, repr=False)
class Defined(foreign.Foreign, Emittable):
    kind: type[IRDLOperation] = attrs.field(kw_only=True)
    run: Rule | None = attrs.field(kw_only=True)
    expansion: Rule | None = attrs.field(kw_only=True)

    def defines(self, op: Operation) -> bool:
        return type(op) is self.kind

    def effect_of(self, op: Any) -> Effect:
        return Effect.NONE if op.original.is_pure else Effect.OBSERVABLE

    def arguments_of(self, op: Operation, convert: Callable[[SSAValue], Any]) -> list[Any]:
        return [_argument(getattr(op, name), convert) for name in self.positions]

    def result_types(self, arguments: Sequence[Any]) -> Sequence[Attribute]:
        if (types := self._inferred(arguments)) is None:
            raise InvalidIR(f"the type rule of {self.name} gives no types, so build it with xDSL")
        return _with_grad(types, arguments)

    def _inferred(self, arguments: Sequence[Any]) -> Sequence[Attribute] | None:
        assert self.infer is not None
        try:
            types = self.infer(*arguments)
        except InvalidIR as error:
            raise InvalidIR(f"{self.name} {error}") from None
        are_types = types is None or all(isinstance(type, Attribute) for type in flatten(types))
        require(are_types, f"the type rule of {self.name} must return types, got {types!r}")
        return None if types is None else flatten(types)

    def verify(self, op: Operation) -> None:
        arguments = self.arguments_of(op, argument_for)
        inferred = self._inferred(arguments)
        wanted = _with_grad(op.result_types if inferred is None else inferred, arguments)
        if difference := type_mismatch(wanted, op.result_types, shape_env()):
            raise InvalidIR(f"{self.name} gives {difference}")

    def emit(self, arguments: Sequence[Any], types: Sequence[Attribute] | None = None) -> Op:
        definition, given = (
            self.kind.get_irdl_definition(),
            dict(zip(self.positions, arguments, strict=True)),
        )
        operands = [_nested(self._operand, given[name]) for name, _ in definition.operands]
        inputs = [x for x in flatten(operands) if x is not None]
        regions = {
            name: _nested(lambda x: _region(x, inputs), given[name])
            for name, _ in definition.regions
        }
        stated: dict[str, dict[str, Any]] = {"attribute": {}, "property": {}}
        for name, (key, place) in definition.accessor_names.items():
            if given.get(name) is not None:
                stated[place][key] = _attribute(given[name])
        if types is None:
            given |= {name: _argument(region, argument_for) for name, region in regions.items()}
            types = self.result_types(list(given.values()))
        op = self.kind.build(
            operands=operands,
            result_types=_grouped(types, [result for _, result in definition.results]),
            attributes=stated["attribute"],
            properties=stated["property"],
            regions=list(regions.values()),
        )
        return foreign.wrap(current_builder().insert(op))

    def _operand(self, argument: Any) -> SSAValue:
        value = as_operand(argument)
        require(isinstance(value, Value), f"{self.name} needs a value, got {argument!r}")
        return value.ssa


def _with_grad(types: Sequence[Attribute], arguments: Sequence[Any]) -> list[Attribute]:
    leaves = flatten(
        [[*x.captured.values()] if isinstance(x, Body) else x for x in flatten(arguments)]
    )
    grad = any(isinstance(x, Value) and x.grad for x in leaves)
    return [type.replace(grad=grad) if isinstance(type, TensorType) else type for type in types]


def _nested(convert: Callable[[Any], Any], given: Any) -> Any:
    """An optional field may be None, and a variadic one is a sequence."""
    if isinstance(given, tuple | list):
        return list(map(convert, given))
    return None if given is None else convert(given)


def _grouped(types: Sequence[Attribute], definitions: Sequence[object]) -> list[Any]:
    """The results that the single fields do not take go to the first variadic one."""
    waiting, grouped = list(types), list[Any]()
    spare = max(len(types) - sum(not isinstance(each, VariadicDef) for each in definitions), 0)
    for each in definitions:
        count = 1
        if isinstance(each, VariadicDef):
            count = min(spare, 1) if isinstance(each, OptionalDef) else spare
            spare -= count
        taken, waiting = waiting[:count], waiting[count:]
        grouped.append(taken if isinstance(each, VariadicDef) else next(iter(taken), None))
    require(not waiting and None not in grouped, f"the op cannot have {len(types)} results")
    return grouped


def _argument(field: Any, convert: Callable[[SSAValue], Any]) -> Any:
    match field:
        case SSAValue():
            return convert(field)
        case Region():
            return Body.of(field, convert)
        case builtin.IntegerAttr() if field.type == builtin.i1:
            return bool(field.value.data)
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return field.value.data
        case builtin.StringAttr():
            return field.data
        case builtin.DenseArrayBase():
            return field.get_values()
        case None | Attribute() if not isinstance(field, builtin.ArrayAttr):
            return field
        case _:
            return tuple(_argument(item, convert) for item in field)


def _attribute(argument: Any) -> Attribute:
    match argument:
        case Attribute():
            return argument
        case bool():
            return builtin.BoolAttr.from_bool(argument)
        case int():
            return builtin.IntegerAttr(argument, builtin.i64)
        case float():
            return builtin.FloatAttr(argument, builtin.f64)
        case str():
            return builtin.StringAttr(argument)
        case tuple() | list():
            return builtin.ArrayAttr(map(_attribute, argument))
        case _:
            raise InvalidIR(f"a property is a number, a string or an attribute, got {argument!r}")


def _region(given: Any, operands: Sequence[SSAValue]) -> Region:
    """A Python function is traced, on values like the op's operands."""
    if isinstance(given, Region):
        return given
    if isinstance(given, Body):
        given.region.clone_into(region := Region(), 0, given.outside())
        return region
    require(callable(given), f"a region is given as a function, got {given!r}")
    outer, block = current_builder(), Block(arg_types=[x.type for x in operands])
    with Builder(outer.module, block) as builder:
        builder.provenance = type(outer.provenance)(outer.provenance.location)
        control.yield_(*flatten(given(*map(Value, block.args))))
    foreign.unwrap_in(block)
    return Region(block)
