"""`--reduce`: drops ever smaller runs of ops, for as long as the pipeline fails the same way.

What the remaining ops took from a dropped one becomes an argument, and what they gave to one
becomes a result. So any subset of a function's ops is a module again.
"""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.dialects import fusion
from fulgurite.dialects.torch.outlining import erase_unused_functions, is_known_everywhere
from fulgurite.ir import foreign, functions, sizes
from fulgurite.ir.errors import Diagnostic, InvalidIR
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType, scalar_type
from fulgurite.ir.verifier import verify
from fulgurite.ir_opt.session import PipelineFailed, Session
from fulgurite.ir_opt.watching import Watcher
from fulgurite.passes.memory.bufferize import unbufferize


def reduce(module: ModuleOp, session: Session) -> ModuleOp:
    try:
        session.run(module.clone(), Watcher())
    except PipelineFailed as caught:
        failure = caught
    else:
        raise Diagnostic("nothing to reduce: the pipeline succeeds; for wrong results add --check")
    foreign.wrap_all(module)
    unbufferize(module)
    shorter = Session(session.options, session.passes[: failure.position + 1])

    def still_fails(func: FuncOp, ops: Sequence[Op]) -> bool:
        try:
            verify(candidate := _module_of(module, func, ops), thorough=True)
            with warnings.catch_warnings(action="ignore"):
                shorter.run(candidate, Watcher())
        except Diagnostic as error:
            return isinstance(error, PipelineFailed) and _kind(error) == _kind(failure)
        return False

    # After `autodiff` the ops are in other functions, and one of those alone may do.
    funcs = sorted(functions.functions(module), key=lambda func: func.sym_name.data == "main")
    func = next(
        (candidate for candidate in funcs if still_fails(candidate, _droppable(candidate))), None
    )
    if func is None:
        raise InvalidIR(f"cannot reduce: the failure needs the module as it is\n{failure}")
    ops = _droppable(func)
    fewest = _shrink(ops, functools.partial(still_fails, func))
    guilty = failure.guilty.name
    print(f"reduced {len(ops)} ops to {len(fewest)}, which fail in {guilty}", file=sys.stderr)
    return _module_of(module, func, fewest)


def _shrink(ops: list[Op], still_fails: Callable[[list[Op]], bool]) -> list[Op]:
    """Ends once no single op can be dropped."""
    run = max(len(ops) // 2, 1)
    while True:
        start, length = 0, len(ops)
        while start < len(ops):
            if still_fails(rest := ops[:start] + ops[start + run :]):
                ops = rest
            else:
                start += run
        if run == 1 and len(ops) == length:
            return ops
        run = max(run // 2, 1)


def _kind(failure: PipelineFailed) -> Hashable:
    """Messages hold values that change as the module shrinks; where they are raised does not."""
    error = failure.error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return failure.position, type(error), frame.filename, frame.lineno


def _droppable(func: FuncOp) -> list[Op]:
    return [op for op in functions.body(func) if not any(map(is_known_everywhere, op.results))]


def _module_of(module: ModuleOp, func: FuncOp, ops: Sequence[Op]) -> ModuleOp:
    """A module whose @main holds `ops`, which are some of those of `func`."""
    block, kept, attributes = Block(), set(ops), list[dict[str, Attribute]]()
    stated = dict[SSAValue, dict[str, Attribute]](
        zip(func.args, functions.argument_attributes(func), strict=True)
    )
    mapping: dict[SSAValue, SSAValue] = {}
    for op in ops:
        for operand in (x for x in op.operands if x not in mapping):
            if (source := producer(operand)) and is_known_everywhere(operand):
                block.add_op(source.clone(mapping))
            else:
                mapping[operand] = block.insert_arg(operand.type, len(block.args))
                mapping[operand].name_hint = operand.name_hint
                attributes.append(stated.get(operand, {}))
        block.add_op(op.clone(mapping))
    results = (y for op in ops for y in op.results if isinstance(y.type, TensorType))
    block.add_op(
        ReturnOp(*(mapping[y] for y in results if not kept.issuperset(functions.users(y))))
    )

    reduced = ModuleOp([], dict(module.attributes))
    main = functions.add_function(reduced, "main", block)
    functions.set_argument_attributes(main, attributes)
    others = (other for other in functions.all_functions(module) if other.sym_name.data != "main")
    reduced.body.block.add_ops([other.clone() for other in others])
    reduced.body.block.add_ops([kernel.op.clone() for kernel in fusion.kernels(module)])
    foreign.unwrap_all(reduced)
    erase_unused_functions(reduced)
    for name in sorted(functions.symbols_of(reduced) - functions.symbol_sources(main).keys()):
        dtype = torch.float64 if sizes.is_float(name) else torch.int64
        block.insert_arg(scalar_type(dtype, static=False), len(block.args)).name_hint = name
        attributes.append({functions.SYMBOL: StringAttr(name)})
    main.update_function_type()
    functions.set_argument_attributes(main, attributes)
    return reduced
