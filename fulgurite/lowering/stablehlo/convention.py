"""The exported functions, and what each of their arguments and results is."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import boundary, outlining
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.nodes import set_arguments
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.symbols import mentioned_symbols, scalar_symbols, symbol_sources
from fulgurite.passes.autodiff.backpropagation import Backpropagation, Node
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import copy_forward
from fulgurite.passes.autodiff.vjp import COTANGENTS, GRADIENTS


class Port(NamedTuple):
    """An argument or a result of an exported function. Equal ports stand for the same tensor."""

    role: str
    name: str

    @property
    def is_given(self) -> bool:
        """Whether the model itself takes it."""
        return self.role in ("parameter", "buffer", "input", "seed")


SEED = Port("seed", "seed")


@attrs.frozen
class Function:
    name: str
    # It ends in a return.
    block: Block
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    # The scalar arguments that give a symbol its value.
    scalars: Mapping[SSAValue, str]

    def signature(self, shape_env: ShapeEnv) -> dict[str, list[dict[str, Any]]]:
        """In plain Python, as for JSON. A symbolic size is a string."""

        def describe(port: Port, value: Any) -> dict[str, Any]:
            shape = value.type.shape if isinstance(value.type, TensorType) else ()
            symbol = self.scalars.get(value)
            return {
                **port._asdict(),
                "dtype": str(value.type.dtype).removeprefix("torch."),
                "shape": [sizes.format_size(n) if sizes.is_symbolic(n) else n for n in shape],
                **({"symbol": symbol, "example": shape_env[symbol]} if symbol else {}),
            }

        return {
            "inputs": list(map(describe, self.inputs, self.block.args)),
            "outputs": list(map(describe, self.outputs, functions.terminator(self.block).operands)),
        }


def ports_of(main: FuncOp, *, is_differentiated: bool) -> tuple[list[Port], list[Port]]:
    """Of the arguments and of the results."""
    inputs = _argument_ports(main)
    outputs = [Port("result", str(index)) for index in range(len(functions.returned(main)))]
    # To an `autodiff` that follows `vjp`, these are inputs and results like any other.
    stated = {} if is_differentiated else module_of(main).attributes
    for key, role, ports, primals in (
        (COTANGENTS, "cotangent", inputs, outputs),
        (GRADIENTS, "gradient", outputs, inputs),
    ):
        try:
            for position, primal in layouts.stated(stated.get(key)) or ():
                ports[position] = Port(role, primals[primal].name)
        except (IndexError, TypeError, ValueError):
            raise InvalidIR(f"{key} does not fit the signature of @main") from None
    return inputs, outputs


def _argument_ports(main: FuncOp) -> list[Port]:
    stated = functions.argument_attributes(main)
    ports = [_weight(attributes) for attributes in stated]
    taken = {port.name for port in ports if port}
    for index, (argument, attributes) in enumerate(zip(main.args, stated, strict=True)):
        if ports[index] is None:
            symbol = attributes.get(functions.SYMBOL)
            hint = argument.name_hint or (symbol.data if isinstance(symbol, StringAttr) else None)
            names = (f"{hint or 'arg'}_{number}" for number in itertools.count(index))
            name = hint if hint and hint not in taken else next(x for x in names if x not in taken)
            taken.add(name)
            ports[index] = Port("input", name)
    return [port for port in ports if port]


def _weight(attributes: Mapping[str, Attribute]) -> Port | None:
    for role, key in (("parameter", functions.PARAMETER), ("buffer", functions.BUFFER)):
        if isinstance(name := attributes.get(key), StringAttr):
            return Port(role, name.data)
    return None


@attrs.frozen
class Directions:
    """Forward and, as the one pullback of its joint function, backward."""

    joint: Joint
    # Of the joint function's arguments and results, and then of the pullback's.
    inputs: list[Port]
    outputs: list[Port]
    cotangents: Sequence[Port]
    gradients: Sequence[Port]

    @property
    def blocks(self) -> list[Block]:
        return [self.joint.forward, *self.joint.pullbacks]


def join(
    module: ModuleOp, inputs: list[Port], outputs: list[Port], differentiated: Collection[int]
) -> Directions:
    """From the flat @main. The results at the positions `differentiated` get a cotangent."""
    main = functions.lookup(module, "main")
    end, results = functions.terminator(main.body.block), functions.returned(main)
    with Builder(module, end):
        seeds = {boundary.result(Value(results[i])).ssa: i for i in sorted(differentiated)}
    ops = functions.body(main)
    block, plain = copy_forward(main, ops, results)
    nodes, incoming, gradients = list[Node](), dict[SSAValue, int](), list[BlockArgument]()
    if seeds:
        # Each `torch.attach` brings the backward that `autodiff` made, as later passes left it.
        backprop = Backpropagation(module, plain, Formulas())
        (node,) = nodes = backprop.run(ops, list(seeds), main.args, {}, as_one_node=True)
        positions = (seeds[backprop.seeds[value]] for value in node.outputs)
        incoming = dict(zip(node.block.args, positions, strict=True))
        gradients = [x for x in main.args if x in node.inputs]
        functions.terminator(node.block).operands = [node.inputs[x].ssa for x in gradients]
        set_arguments(node.block, sorted(incoming, key=incoming.__getitem__))
    joint = Joint.of(module, block, [node.block for node in nodes])
    joint.func.arg_attrs = main.arg_attrs
    return Directions(
        joint,
        inputs,
        outputs,
        [Port("cotangent", outputs[position].name) for position in sorted(incoming.values())],
        [Port("gradient", inputs[x.index].name) for x in gradients],
    )


def differentiable(main: FuncOp) -> list[int]:
    return [i for i, value in enumerate(functions.returned(main)) if has_grad(value.type)]


def split(directions: Directions) -> list[Function]:
    """`@main` alone, or `@forward` and `@backward`."""
    func, pullbacks = directions.joint.func, directions.joint.pullbacks
    ports = dict(zip(func.args, directions.inputs, strict=True))
    scalars = scalar_symbols(func)
    sources = symbol_sources(func.args, scalars)
    # Backward reads a symbol off the argument that forward does, unless it has another that does.
    lacking = (sources[name][0] for x in pullbacks for name in _lacking(x) if name in sources)
    parts = directions.joint.partition(dict.fromkeys(pullbacks, tuple(lacking)))

    end = functions.terminator(parts.forward)
    returned, count = list(end.operands), len(directions.outputs)
    residuals = [value for value in returned[count:] if value not in ports]
    end.operands = [*returned[:count], *residuals]
    outputs = [*directions.outputs, *(Port("residual", str(i)) for i in range(len(residuals)))]
    ports = dict(zip(end.operands, outputs, strict=True)) | ports
    name = "forward" if pullbacks else "main"
    made = [Function(name, parts.forward, directions.inputs, outputs, scalars)]
    for block, positions in zip(parts.backwards, parts.saved, strict=True):
        saved = {argument: returned[i] for argument, i in zip(block.args, positions, strict=False)}
        own: dict[SSAValue, str] = {
            argument: scalars[x] for argument, x in saved.items() if x in scalars
        }
        inputs = [*(ports[value] for value in saved.values()), *directions.cotangents]
        made.append(Function("backward", block, inputs, directions.gradients, own))
    return made


def _lacking(pullback: Block) -> list[str]:
    given = symbol_sources([*outlining.free_values(pullback), *pullback.args], {})
    return sorted(mentioned_symbols(pullback) - given.keys())
