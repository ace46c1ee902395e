"""Splits a pure @main into a forward that also returns its residuals, and pullbacks that take them.

Here a residual is a result like any other, with a gradient of its own. So the two functions can be
transformed and differentiated again, each by itself.
"""

from collections.abc import Callable, Collection, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Effect, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import pull_back
from fulgurite.passes.autodiff.slicing import extract, values_of


def varying_results(main: FuncOp, wrt: Collection[int]) -> tuple[int, ...]:
    """The positions of the results whose gradient can reach one of the arguments `wrt`."""
    varying: set[SSAValue] = {main.args[index] for index in wrt}
    for op in functions.body(main):
        if not varying.isdisjoint(op.operands):
            varying.update(y for y in op.results if has_grad(y.type))
    return tuple(index for index, y in enumerate(functions.returned(main)) if y in varying)


def return_residuals(
    module: ModuleOp, wrt: Sequence[int], *, create_graph: bool
) -> tuple[int, ...]:
    """Let @main return what its pullbacks read. Gives the positions among arguments and results.

    With `create_graph` the residuals get cotangents too, which may call for further ones.
    """
    main = functions.lookup(module, "main")
    values, read, seeded = values_of(main.body.block), dict[SSAValue, None](), None
    while seeded is None or (create_graph and seeded != varying_results(main, wrt)):
        seeded = varying_results(main, wrt)
        trial = module.clone()
        block = functions.lookup(trial, "main").body.block
        originals = dict(zip(values_of(block), values, strict=True))

        def is_residual(x: SSAValue, known: Collection[SSAValue] = originals) -> bool:
            return x in known and not _is_free(x)

        _, taken, _ = _pulled_back(trial, seeded, wrt, is_residual, create_graph=create_graph)
        for condition in ShapeEnv(trial).assumptions:
            ShapeEnv(module).assume(condition)
        read |= dict.fromkeys(originals[x] for x in taken)
        returned = functions.returned(main)
        added = read.keys() - {*returned, *main.args}
        functions.set_returned(main, [*returned, *filter(added.__contains__, read)])
    positions = _positions(main)
    return tuple(sorted(positions[x] for x in read))


def _positions(main: FuncOp) -> dict[SSAValue, int]:
    values = list(enumerate((*main.args, *functions.returned(main))))
    return {x: index for index, x in reversed(values)}


def _is_free(value: SSAValue) -> bool:
    """Whether it follows from numbers alone, as a constant does."""
    op = producer(value)
    is_pure = op is not None and op.effect is Effect.NONE
    return is_pure and not any(isinstance(type, TensorType) for type in op.operand_types)  # pyright: ignore


def to_pullback(
    module: ModuleOp,
    residuals: Collection[int],
    given: Sequence[int],
    wanted: Sequence[int],
    *,
    create_graph: bool,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Replace @main by a function of some `residuals`, and cotangents for the results `given`.

    Returns the positions of those residuals, and of the arguments whose gradients it returns.
    """
    main = functions.lookup(module, "main")
    positions = {x: index for x, index in _positions(main).items() if index in residuals}
    block, taken, inputs = _pulled_back(
        module, given, wanted, positions.__contains__, create_graph=create_graph
    )
    if missing := [x for x in taken if x not in positions]:
        raise Unsupported(f"its gradient reads a {missing[0].type} that forward has not saved")
    functions.replace_main(module, block)
    return tuple(positions[x] for x in taken), inputs


def _pulled_back(
    module: ModuleOp,
    given: Sequence[int],
    wanted: Sequence[int],
    is_residual: Callable[[SSAValue], bool],
    *,
    create_graph: bool,
) -> tuple[Block, list[SSAValue], tuple[int, ...]]:
    """The pullback, what it takes before the cotangents, and the arguments that get a gradient."""
    main = functions.lookup(module, "main")
    block, forward, count = main.body.block, set(functions.body(main)), len(main.args)
    outputs = [Value(functions.returned(main)[index]) for index in given]
    types = (y.type if create_graph else without_grad(y.type) for y in outputs)
    cotangents = [block.insert_arg(type, len(block.args)) for type in types]
    inputs, end = [Value(main.args[index]) for index in wanted], functions.terminator(block)
    found = pull_back(module, end, outputs, inputs, list(map(Value, cotangents)), create_graph)
    gradients = {at: x.ssa for at, x in zip(wanted, found, strict=True) if x is not None}
    effects = (op for op in functions.body(main) if op not in forward and op.effect > Effect.NONE)
    new, taken = extract(block, list(gradients.values()), is_residual, effects)
    # Every cotangent comes last, whether or not it is read.
    old = dict(zip(taken, new.args, strict=True))
    for cotangent in block.args[count:]:
        moved = new.insert_arg(cotangent.type, len(new.args))
        if cotangent in old:
            old[cotangent].replace_all_uses_with(moved)
            new.erase_arg(old[cotangent])
    return new, [x for x in taken if x not in cotangents], tuple(gradients)
