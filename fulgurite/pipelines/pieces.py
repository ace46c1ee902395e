"""Makes a captured @main callable under transforms: pure pieces, and then the views it returns."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.custom.gradients import rules_of_the_process, tie
from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.lowering.host.codegen import write_function
from fulgurite.passes.autodiff.reference import alone
from fulgurite.passes.expansion import expand_associative_scans
from fulgurite.pipelines.derivable import Derivable, Origin
from fulgurite.runtime import transforms
from fulgurite.runtime.functions import Function


def in_pieces(module: ModuleOp, origin: Origin) -> Function:
    module = foreign.wrapped(module)
    module = alone(functions.lookup(module, "main").clone(), module)
    expand_associative_scans(module)
    # A transform may put other ops in the place of one that has a user's rule.
    tie(module, rules_of_the_process())
    main = functions.lookup(module, "main")
    visible = _visible_values(main.body.block)
    # The pieces share all that is left of the module.
    rest = module.clone()
    functions.replace_main(rest, Block([ReturnOp()]))
    pieces: dict[Op, Derivable] = {}

    def wrap(body: Block, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        body.add_op(ReturnOp(*(y.ssa for y in outputs)))
        functions.replace_main(own := rest.clone(), body)
        strides = {at: visible[y.ssa] for at, y in enumerate(outputs) if y.ssa in visible}
        op = autograd.call.create([FunctionRef("main"), inputs], [y.ssa.type for y in outputs])
        pieces[op] = Derivable(own, origin, strides)
        return op

    for ops in _stretches(boundary.computation(main), visible):
        outlining.move_out(ops[0], ops[-1], wrap)

    def link(op: Op) -> Any:
        if op in pieces:
            return functools.partial(_call, pieces[op])
        return _alias if op.operator is boundary.alias else None

    return write_function(main.body.block, "main", link)


def _visible_values(block: Block) -> dict[SSAValue, Strides | None]:
    """Remove each `torch.result`. Gives the values that stand for them, with their strides."""
    visible: dict[SSAValue, Strides | None] = {}
    memory: set[SSAValue] = set(block.args)
    for op in functions.ops_of(block):
        if op.operator is boundary.result:
            x = Value(op.operands[0])
            if functions.storage_root(x.ssa) in memory:
                with Builder.before(op):
                    (x,) = aten("clone").emit([x, None], [x.type]).values
            memory.add(functions.storage_root(x.ssa))
            visible[x.ssa] = op.argument("strides")
            functions.replace_op(op, [x.ssa])
    return visible


def _stretches(ops: Sequence[Op], visible: Iterable[SSAValue]) -> list[list[Op]]:
    """One ends at each result that later ops use, so that the caller's hooks on it see those."""
    computing = set(ops)
    used = (x for x in visible if any(user in computing for user in functions.users(x)))
    ends = {producer(x) for x in used if Value(x).grad}
    stretches: list[list[Op]] = [[]]
    for op in ops:
        if not any(map(outlining.is_known_everywhere, op.results)):
            stretches[-1].append(op)
        if op in ends:
            stretches.append([])
    return [stretch for stretch in stretches if stretch]


def _call(piece: Derivable, symbols: transforms.Symbols, *arguments: Any) -> Sequence[Any]:
    return transforms.call(piece, symbols, arguments)


def _alias(base: Any, view: str, arguments: Any, item: Any, tracked: bool, same: Any) -> Any:
    """It was captured with grad enabled, whatever the caller's mode."""
    assert boundary.alias.impl is not None
    is_tracked = tracked and torch.is_grad_enabled()
    return [boundary.alias.impl(base, view, arguments, item, is_tracked, same)]
