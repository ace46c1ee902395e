"""The Jacobian-vector product, from function to function."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects import prim
from fulgurite.dialects.prim.combining import as_tree
from fulgurite.dialects.torch import autograd, flow, outlining, tangents
from fulgurite.dialects.torch.aten import Aten, map_arguments, zeros
from fulgurite.dialects.torch.custom.definitions import Defined
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import PassFailed, Unsupported
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import GRADIENTS, Rule
from fulgurite.ir.rules import call_rule, checked_results
from fulgurite.ir.transforms import TANGENTS, linear_in
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.attention.plain import write_out_attention
from fulgurite.passes.autodiff.inner import ops_between
from fulgurite.passes.flow.transforms import push_through
from fulgurite.passes.transforms import rewriting
from fulgurite.passes.transforms.recording import Recordings
from fulgurite.passes.transforms.sketches import dense_layouts
from fulgurite.passes.transforms.transposing import transposed_gradient
from fulgurite.runtime.functions import flatten


@dataclass(frozen=True)
class JVP(ModulePass):
    """Replace @main by a function that also computes the tangents of its results.

    That takes the arguments, and then a tangent for each of those at the positions `wrt`, by
    default all with `grad`. It returns the results, and then a tangent for each that has `grad`.
    Without `create_graph` nothing in it has `grad`, so it cannot be differentiated again.
    """

    name = "jvp"

    wrt: tuple[int, ...] | None = None
    create_graph: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = functions.lookup(op, "main")
        if not any(has_grad(x.type) for x in main.args):
            raise PassFailed("jvp needs an argument with grad", location_of(main))
        rewriting.replace_main(op, jvp(op, main, self.wrt, create_graph=self.create_graph))


def jvp(
    module: ModuleOp, func: FuncOp, wrt: Collection[int] | None = None, *, create_graph: bool = True
) -> FuncOp:
    """Add the function that `JVP` describes to the module."""
    return _transform(module, func, wrt, create_graph, gives_zeros=True)[0]


def with_tangents(
    module: ModuleOp, func: FuncOp, wrt: Collection[int] | None = None, *, create_graph: bool = True
) -> tuple[FuncOp, list[int]]:
    """Like `jvp`, but without the tangents that are zero. Also the results that have one."""
    return _transform(module, func, wrt, create_graph, gives_zeros=False)


def _transform(
    module: ModuleOp,
    func: FuncOp,
    wrt: Collection[int] | None,
    create_graph: bool,
    *,
    gives_zeros: bool,
) -> tuple[FuncOp, list[int]]:
    with_grad = [x.index for x in func.args if has_grad(x.type)]
    if lacking := sorted(set(wrt or ()) - set(with_grad)):
        raise PassFailed(
            f"jvp needs an argument with grad at position {lacking[0]}, but "
            f"@{func.sym_name.data} has those only at {with_grad}",
            location_of(func),
        )
    with rewriting.copy_of(module, func, "jvp") as new:
        block, stated = new.body.block, functions.argument_attributes(func)
        rewriting.flatten_ops(module, new, "jvp", _expansion_of)
        forward = _ForwardMode()
        for x in [x for x in block.args if x.index in (with_grad if wrt is None else wrt)]:
            forward.tangents[Value(x)] = Value(block.insert_arg(x.type, len(block.args)))
            block.args[-1].name_hint = "tangent"
            stated.append({})
        end = functions.terminator(block)
        for op in ops_between(forward.tangents, [*map(Value, end.operands)], end):
            with rewriting.blaming("jvp", op):
                write_out_attention(op)
        for op in ops_between(forward.tangents, [*map(Value, end.operands)], end):
            with rewriting.blaming("jvp", op), Builder.after(op):
                forward.differentiate(op)
        results = list(map(Value, end.operands))
        given = [y.grad if gives_zeros else y in forward.tangents for y in results]
        positions = [index for index, is_given in enumerate(given) if is_given]
        with Builder(module, end):
            found = [forward.tangents.get(results[i]) or zeros(results[i].type) for i in positions]
        end.operands = [*end.operands, *(tangent.ssa for tangent in found)]
        functions.set_argument_attributes(new, stated)
    if not create_graph:
        _drop_grad(new)
    return new, positions


def _expansion_of(op: Op) -> Rule | None:
    if not any(map(has_grad, op.result_types)) or op.operator in TANGENTS:
        return None
    if isinstance(op.operator, Defined) and op.name not in GRADIENTS:
        return op.operator.expansion
    return as_tree if op.operator is prim.reduce else None


def _drop_grad(func: FuncOp) -> None:
    functions.erase_dead_ops(outlining.drop_grad(func.body))
    func.update_function_type()


class _ForwardMode:
    def __init__(self) -> None:
        # A value that is missing has a tangent of zero.
        self.tangents: dict[Value, Value] = {}
        self._recordings, self._gradients = Recordings(), Formulas(create_graph=True)

    def differentiate(self, op: Op) -> None:
        if not any(Value(x) in self.tangents for x in op.operands):
            return
        if flow.is_flow(op):
            return push_through(op, self.tangents, with_tangents)
        methods = self._by_rule, self._by_linearity, self._by_gradient_rule, self._by_formula
        attempts = (method(op) for method in (*methods, self._by_transposing))
        found = next(found for found in attempts if found is not NotImplemented)
        for y, tangent in zip(op.values, found, strict=True):
            if y.grad and tangent is not None:
                self.tangents[y] = tangents.fit(tangent, y.type)

    def _tangent_of(self, argument: Any) -> Value | None:
        return self.tangents.get(argument) if isinstance(argument, Value) else None

    def _by_rule(self, op: Op) -> Any:
        if (rule := rewriting.rule_in(TANGENTS, op)) is None:
            return NotImplemented
        what, out = "its tangent rule", op.values[0] if len(op.results) == 1 else op.values
        found = call_rule(rule, what, self._tangent_of, out, *op.arguments)
        if found is NotImplemented:
            return found
        given = flatten([found])
        types = [None if x is None else y for x, y in zip(given, op.result_types, strict=False)]
        return checked_results(given, [*types, *op.result_types[len(given) :]], what)

    def _by_linearity(self, op: Op) -> Any:
        """A sum with a term for each group: the op itself, on the tangents of that group."""
        named = dict(zip(op.operator.positions, op.arguments, strict=True))
        waiting = {name for name, x in named.items() if any(map(self._tangent_of, flatten([x])))}
        groups = linear_in(op)
        if not groups or not waiting <= {name for group in groups for name in group}:
            return NotImplemented

        def tangent_or_zero(x: Any, name: str) -> Any:
            if name in waiting and (tangent := self._tangent_of(x)):
                return tangent
            if x is None or (name == "bias" and isinstance(op.operator, Aten)):
                return None
            return zeros(x.type) if is_tensor(x) else 0

        terms = []
        # Groups may share a bias, whose tangent should go to a term that is needed anyway.
        for group in sorted(groups, key=lambda group: group[0] not in waiting):
            if not waiting.isdisjoint(group):
                changed = {
                    name: map_arguments(functools.partial(tangent_or_zero, name=name), named[name])
                    for name in group
                }
                terms.append(_emit_like(op, list((named | changed).values())))
                waiting -= set(group)
        return [tangents.total(parts) for parts in zip(*terms, strict=True)]

    def _by_gradient_rule(self, op: Op) -> Any:
        """The Jacobian of a pointwise op is diagonal, and so its own transpose."""
        if not isinstance(op.operator, prim.Pointwise) or rewriting.is_users(op.operator):
            return NotImplemented
        rule, arguments = GRADIENTS[op.name], op.arguments
        given = enumerate(map(self._tangent_of, arguments))
        return [tangents.total([rule(t, op.values[0], *arguments)[i] for i, t in given if t])]

    def _by_formula(self, op: Op) -> Any:
        given = [self._tangent_of(Value(x)) for x in op.operands]
        return self._recordings.tangents(op, given) if _is_atens(op) else NotImplemented

    def _by_transposing(self, op: Op) -> Any:
        if op.operator is autograd.attach:
            raise Unsupported("it is a custom Function, whose own jvp is not in the module")
        return transposed_gradient(op, self.tangents, self._gradients, is_trusted=_is_atens(op))


def _is_atens(op: Op) -> bool:
    return isinstance(op.operator, Aten) and not rewriting.is_users(op.operator)


def _emit_like(op: Op, arguments: Sequence[Any]) -> list[Value | None]:
    """The op on other arguments of the same shapes, in the layouts that it states for its own."""
    new = op.operator.emit(arguments)
    if layouts.STRIDES in op.attributes:
        # Only a bias can have gone, and no tensor follows that.
        pairs = zip(op.operands, dense_layouts(op), strict=True)
        stated = (strides for x, strides in pairs if Value(x).is_tensor)
        strides = tuple(next(stated) if Value(x).is_tensor else None for x in new.operands)
        new.attributes[layouts.STRIDES] = LiteralAttr.of(strides)
    return [y if y.is_tensor else None for y in new.values]
