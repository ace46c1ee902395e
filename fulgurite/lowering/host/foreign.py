"""Runs the ops of other dialects that `define_op` has given a meaning."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Attribute, Block, Region
from xdsl.traits import IsTerminator

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.custom.definitions import Defined
from fulgurite.dialects.torch.custom.kernels import cotangents_by_value, type_of, with_backward
from fulgurite.ir import calls, foreign, functions, sizes
from fulgurite.ir.bodies import Body
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, argument_for, is_foreign, location_of, source_line
from fulgurite.ir.op_verifier import format_types
from fulgurite.ir.operator import GRADIENTS, as_operand
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import SCALAR_DTYPES, ScalarType, TensorType, is_static, without_grad
from fulgurite.ir.value import Value
from fulgurite.lowering.host.codegen import write_function
from fulgurite.runtime.functions import flatten

Symbols = Mapping[str, Any]
# Takes a list of the op's operands and any further values, emits ops, and lists results.
Emit = Callable[..., Sequence[Any]]


def require_meanings(module: ModuleOp) -> None:
    """Raise at the first op that cannot run."""
    outermost = (op for f in functions.all_functions(module) for op in functions.walk(f.body.block))
    for op in (inner for outer in filter(is_foreign, outermost) for inner in outer.walk()):
        if isinstance(op, Op):
            if op.regions or op.operator is calls.call:
                message = f"{op.name} cannot run in the region of a foreign op; expand that first"
                raise InvalidIR(message, location_of(op))
        elif not isinstance(foreign.operator_of(op), Defined) and (
            op.next_op or not op.has_trait(IsTerminator)
        ):
            raise InvalidIR(
                f"{foreign.name_of(op)} cannot run, since its meaning is unknown; rewrite it, or "
                "give it one with fulgurite.define_op",
                location_of(op),
            )


def link_foreign(op: Op) -> "_Runner | None":
    return _Runner(op) if isinstance(op, foreign.ForeignOp) else None


class _Runner:
    """Takes the symbols' values and a wrapped op's operands, and returns its results."""

    def __init__(self, op: foreign.ForeignOp) -> None:
        if not isinstance(op.operator, Defined):
            raise InvalidIR(f"{op.name} cannot run, since its meaning is unknown", location_of(op))
        self._op, self._operator, self._rule = op, op.operator, GRADIENTS.get(op.name)
        self._inputs, self._outputs = map(_tensor_positions, (op.operand_types, op.result_types))
        self._inliners = {x: functools.partial(self._inline, x) for x in op.original.op.regions}
        self._traced = functools.lru_cache(maxsize=64)(self._trace)

    def __call__(self, symbols: Symbols, *operands: Any) -> Sequence[Any]:
        tensors = [operands[index] for index in self._inputs]
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not is_tracked or not self._outputs:
            return self._forward(symbols, operands)
        if self._rule is None and self._operator.expansion:
            return self._checked(self._expanded(symbols, operands), symbols)
        results = self._forward(symbols, operands)
        # Autograd saves the tensors. Held here as well, they would be kept for ever.
        others = _with(operands, self._inputs, ()), _with(results, self._outputs, ())
        backward = functools.partial(self._backward, symbols, *others)
        linked = with_backward([results[index] for index in self._outputs], tensors, backward)
        return _with(results, self._outputs, linked)

    def _forward(self, symbols: Symbols, operands: Sequence[Any]) -> Sequence[Any]:
        op, run = self._op, self._operator.run
        tensors = [operands[index].detach().contiguous() for index in self._inputs]
        # A value of a foreign type may keep a tensor, whose memory the caller can overwrite.
        if not all(isinstance(type, TensorType | ScalarType) for type in op.result_types):
            tensors = [x.clone() for x in tensors]
        operands = _with(operands, self._inputs, tensors)
        versions = list(map(internals.version_of, tensors))
        with torch.no_grad():
            if run is None:
                results = self._expanded(symbols, operands)
            else:
                returned = run(*self._with_functions(symbols, operands))
                results = [returned] if len(op.results) == 1 else returned or ()
            if versions != list(map(internals.version_of, tensors)):
                raise RuntimeError(f"{source_line(op)}: {op.name} wrote to an operand")
            return self._checked(results, symbols)

    def _checked(self, results: Any, symbols: Symbols) -> list[Any]:
        """Generated kernels trust the types, and may write over a result, so that is copied."""
        self._require(results, self._op.result_types, symbols, f"{self._op.name} must give")
        return _with(results, self._outputs, [results[index].clone() for index in self._outputs])

    def _require(
        self, values: Any, types: Sequence[Attribute], symbols: Symbols, what: str
    ) -> None:
        wanted = [_concrete(type, symbols) for type in types]
        values = values if isinstance(values, tuple | list) else [values]
        if len(values) != len(wanted) or not all(map(_has_type, values, wanted)):
            got: Any = [type_of(x) if isinstance(x, torch.Tensor) else repr(x) for x in values]
            place = source_line(self._op)
            raise RuntimeError(f"{place}: {what} {format_types(wanted)}, not {format_types(got)}")

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return self._op.substitute(lambda _: next(remaining))

    def _with_functions(self, symbols: Symbols, operands: Sequence[Any]) -> list[Any]:
        """The arguments, in which each region is a function of tensors."""

        def run(region: Region, *given: Any) -> Any:
            types = tuple(region.block.arg_types)
            self._require(given, types, symbols, f"a region of {self._op.name} takes")
            results = self._run(self._inliners[region], symbols, (*operands, *given), types)
            return results[0] if len(results) == 1 else tuple(results)

        def convert(x: Any) -> Any:
            if type(x) is tuple and any(isinstance(item, Body) for item in x):
                return tuple(map(convert, x))
            return functools.partial(run, x.region) if isinstance(x, Body) else x

        return list(map(convert, self._arguments(operands)))

    def _inline(self, region: Region, operands: Sequence[Any], *given: Value) -> Sequence[Any]:
        outside = dict(zip(self._op.original.inputs, operands, strict=True))
        return flatten(Body.of(region, outside.__getitem__)(*given))

    def _expanded(self, symbols: Symbols, operands: Sequence[Any]) -> Sequence[Any]:
        return self._run(self._expand, symbols, operands)

    def _expand(self, operands: Sequence[Any]) -> Sequence[Any]:
        assert self._operator.expansion is not None
        if (values := self._operator.expansion(*self._arguments(operands))) is None:
            raise InvalidIR(f"the expansion of {self._op.name} returns None, so it cannot run")
        return flatten(values)

    def _backward(
        self, symbols: Symbols, operands: Any, results: Any, inputs: Any, outputs: Any, grads: Any
    ) -> Sequence[Any]:
        foreign.require_gradient(self._op)
        given = (*_with(operands, self._inputs, inputs), *_with(results, self._outputs, outputs))
        types = [*map(without_grad, self._op.result_types)]
        types += [types[index] for index in self._outputs]
        return self._run(self._differentiate, symbols, (*given, *grads), tuple(types))

    def _differentiate(self, operands: Sequence[Any], *values: Value) -> Sequence[Any]:
        assert self._rule is not None
        outs = values[: len(self._op.results)]
        grads = _with([None] * len(outs), self._outputs, values[len(outs) :])
        found = cotangents_by_value(self._rule, grads, outs, self._arguments(operands))
        return [found.get(operands[index]) for index in self._inputs]

    def _run(
        self, emit: Emit, symbols: Symbols, given: Sequence[Any], types: Sequence[Attribute] = ()
    ) -> Sequence[Any]:
        """`given` has the op's operands, and then a value for each of `types`."""
        function, present = self._traced(emit, types, tuple(symbols.items()))
        results = iter(function(symbols, list(given)))
        return [next(results) if is_present else None for is_present in present]

    def _trace(
        self, emit: Emit, types: Sequence[Attribute], symbols: Any
    ) -> tuple[Any, list[bool]]:
        """For these values of the symbols alone, since a rule may ask about sizes."""
        op, module, own = self._op, ModuleOp([]), self._op.operand_types
        ShapeEnv(module).set_hints(dict(symbols))
        is_gradient = emit == self._differentiate  # A gradient rule sees no `grad`.
        block = Block(arg_types=[*(map(without_grad, own) if is_gradient else own), *types])
        pairs = zip(op.operands, block.args, strict=False)
        operands = [argument_for(x) if is_static(x.type) else Value(arg) for x, arg in pairs]
        try:
            with Builder(module, block) as builder:
                builder.provenance = builder.provenance._replace(location=op.location)
                values = emit(operands, *map(Value, block.args[len(own) :]))
                block.add_op(ReturnOp(*(as_operand(y).ssa for y in values if y is not None)))
        except InvalidIR as error:
            raise error.at(location_of(op)) from None
        return write_function(block, "foreign", link_foreign), [y is not None for y in values]


def _tensor_positions(types: Sequence[Attribute]) -> list[int]:
    return [index for index, type in enumerate(types) if isinstance(type, TensorType)]


def _with(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """`values`, with `new` at `positions`, or None where that ends."""
    changes = dict.fromkeys(positions) | dict(zip(positions, new, strict=False))
    return [changes.get(index, value) for index, value in enumerate(values)]


def _concrete(type: Attribute, symbols: Symbols) -> Attribute:
    if not isinstance(type, TensorType):
        return type
    return type.replace(shape=[sizes.evaluate(size, symbols) for size in type.shape], grad=False)


def _has_type(value: Any, wanted: Attribute) -> bool:
    if isinstance(wanted, TensorType):
        return isinstance(value, torch.Tensor) and type_of(value) == wanted
    return not isinstance(wanted, ScalarType) or SCALAR_DTYPES.get(type(value)) == wanted.dtype
