"""Exports a whole module as StableHLO, for IREE, XLA and whatever else reads that."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.printer import Printer

from fulgurite.dialects.torch import autograd, random
from fulgurite.ir import functions, sizes
from fulgurite.ir.errors import Diagnostic, suggest
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.lowering.stablehlo import convention, symbols
from fulgurite.lowering.stablehlo.convention import SEED, Port
from fulgurite.lowering.stablehlo.conversion import convert
from fulgurite.lowering.stablehlo.expansions.random import replace_seeds
from fulgurite.lowering.stablehlo.flattening import flatten
from fulgurite.lowering.stablehlo.legalizing import legalize
from fulgurite.passes.autodiff.steps import merge_step

_HEADER = """\
// StableHLO, exported by Fulgurite. Each argument and result states a role and a name, and those
// that agree in both are the same tensor.
//   parameter, buffer  a weight, by its name in the model's state_dict
//   input              an argument of the model. A Python number has no dimensions
//   seed               decides every random op. Give another one at each step
//   result             what the model returns or stores, by its position
//   updated            the new value of the weight or input of that name. Use it in the next step
//   residual           goes from @forward to @backward
//   cotangent          the gradient of the result or update of that name: 1 for a loss, else zeros
//   gradient           that of the weight or input of that name
// Nothing checks the assumptions, or that equal symbols in the shapes are equal sizes.
"""


class Converted(NamedTuple):
    module: ModuleOp
    # Its functions' arguments and results, and its assumptions, in plain Python.
    signature: dict[str, Any]


def convert_module(module: ModuleOp, fixed: Mapping[str, Any], entry: str | None) -> Converted:
    """`module` is left as it is. The symbols in `fixed` get those values.

    With `entry`, only the function of that name is converted, as @main.
    """
    merge_step(module := module.clone())
    main = functions.lookup(module, "main")
    symbols.check_fixed(module, fixed)
    random.release_eager_rng(module)
    is_differentiated = any(op.operator is autograd.call for op in functions.body(main))
    inputs, outputs = convention.ports_of(main, is_differentiated=is_differentiated)
    kept, written = flatten(module, fixed)
    symbols.substitute_assumptions(module, fixed)
    outputs += [Port("updated", inputs[position].name) for position in written]
    inputs = [inputs[position] for position in kept]
    seeded = convention.differentiable(main) if is_differentiated else ()
    directions = convention.join(module, inputs, outputs, seeded)
    legalize(directions.joint.func, directions.blocks)
    if replace_seeds(directions.blocks):
        inputs.append(SEED)
    parts = convention.split(directions)

    free = list(symbols.symbol_sources(parts[0].block.args, parts[0].scalars))
    assumptions = list(map(sizes.format_size, symbols.assumptions(module, free)))
    if entry is not None:
        if entry not in (names := [part.name for part in parts]):
            raise Diagnostic(f"the export has no function @{entry}; {suggest(entry, names)}")
        parts = [attrs.evolve(parts[names.index(entry)], name="main")]
    stated = {"fulgurite.assumptions": ArrayAttr(map(StringAttr, assumptions))}
    signature = {part.name: part.signature(ShapeEnv(module)) for part in parts}
    converted = ModuleOp(list(map(convert, parts, signature.values())), stated)
    return Converted(converted, {"functions": signature, "assumptions": assumptions})


def format_stablehlo(converted: ModuleOp, *, locations: bool = False) -> str:
    stream = io.StringIO()
    Printer(stream, print_debuginfo=locations).print_op(converted)
    return f"{_HEADER}{stream.getvalue()}\n"
