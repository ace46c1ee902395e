"""The `fusion` dialect: regions of `prim` ops, the kernels that they become, and launches."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import FusedLoc, ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fulgurite.dialects.prim import Kind, kind_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import OPERAND, LiteralAttr
from fulgurite.ir.nodes import listed
from fulgurite.ir.op import Effect, Op, Parameter, module_of
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

# On a kernel: the target that builds it. Without one, its `prim` ops run one by one.
# On a library call: the target that has a quicker way to make it.
TARGET = "fusion.target"
# On a kernel: the last of its target's passes that has run on it.
STAGE = "fusion.stage"
# On a region or a `prim` op: why no target takes it.
REFUSAL = "fusion.refusal"
# On a launch: for each result, the position of an operand whose memory it may take, or `none`.
OVERWRITES = "fusion.overwrites"

# These ops are in so many kernels that a label names them only if it has room.
_COMMON = {
    *("cast", "full", "iota", "add", "sub", "mul", "div", "neg"),
    *("where", "and", "ge", "lt", "ne"),
}
_MAX_IN_A_LABEL = 5

# Its block takes the operands and yields the results, which share memory with nothing.
region = Operator("fusion.region", (Parameter("inputs"),), None, variadic=True, regions=1)

# A symbol of the module. Its first block says what it computes, in `prim` ops. Its second holds
# the op that its target has converted those to, or nothing.
kernel = Operator(
    "fusion.kernel",
    (Parameter("name"), Parameter("strides", ()), Parameter("result_strides", ())),
    None,
    effect=Effect.OBSERVABLE,
    regions=2,
    is_symbol=True,
)

# Runs a kernel, on inputs that are first brought into its strides. It writes its results into the
# buffers `outs`, or without those allocates them.
launch = Operator(
    "fusion.launch", (Parameter("kernel"), Parameter("inputs"), Parameter("outs", ())), None
)


@operator("fusion.yield", variadic=True, is_terminator=True)
def yield_(*values: Value) -> Sequence[Attribute]:
    """Ends the block of a region or a kernel, and gives its results."""
    return ()


@attrs.frozen
class Kernel:
    """A view of a `fusion.kernel` op."""

    op: Op

    @property
    def name(self) -> str:
        return self.op.literals[0].name

    @property
    def strides(self) -> Sequence[Strides | None]:
        """Of each operand, with None for a scalar."""
        return self.op.literals[1]

    @property
    def result_strides(self) -> Sequence[Strides]:
        return self.op.literals[2]

    @property
    def target(self) -> str | None:
        return target_of(self.op)

    @property
    def stage(self) -> str | None:
        stage = self.op.attributes.get(STAGE)
        return stage.data if isinstance(stage, StringAttr) else None

    @property
    def body(self) -> Block:
        """The `prim` ops."""
        return self.op.regions[0].block

    @property
    def results(self) -> Sequence[SSAValue]:
        return tuple(functions.terminator(self.body).operands)

    @property
    def device(self) -> torch.device:
        return Value(self.results[0]).device

    @property
    def shape_env(self) -> ShapeEnv:
        return ShapeEnv(module_of(self.op))

    @property
    def implementation(self) -> Op | None:
        """What its target has converted the body to, such as a `loop.kernel`."""
        op = self.op.regions[1].block.first_op
        return op if isinstance(op, Op) else None

    def empty_results(self, symbols: Mapping[str, Any]) -> list[torch.Tensor]:
        """An uninitialized tensor for each result, in its strides."""
        return [
            torch.empty_strided(
                *sizes.evaluator((y.shape, strides))(symbols), dtype=y.dtype, device=y.device
            )
            for y, strides in zip(map(Value, self.results), self.result_strides, strict=True)
        ]

    def evaluate(
        self,
        table: Mapping[str, Callable[..., Any]],
        symbols: Mapping[str, Any],
        operands: Sequence[Any],
    ) -> list[Any]:
        """Follow the `prim` ops in order, and give what stands for each result.

        `table["add"]` takes the arguments of a `prim.add`, with each size as a number.
        Operands and results are whatever those take and give: arrays, or names in a source.
        """

        def concrete(x: Any) -> Any:
            if isinstance(x, SSAValue):
                return known[x]
            return tuple(map(concrete, x)) if isinstance(x, tuple) else sizes.evaluate(x, symbols)

        known: dict[SSAValue, Any] = dict(zip(self.body.args, operands, strict=True))
        for op in functions.ops_of(self.body):
            arguments = concrete(tuple(op.substitute(lambda operand: operand)))
            function = table[op.name.removeprefix("prim.")] if kind_of(op) else op.operator.impl
            known[op.results[0]] = function(*arguments)  # pyright: ignore[reportOptionalCall]
        return [known[y] for y in self.results]

    def implement(self, op: Op) -> None:
        block = self.op.regions[1].block
        if block.first_op is not None:
            block.erase_op(block.first_op)
        block.add_op(op)

    def copy(self) -> "Kernel":
        """A copy in a module of its own."""
        ModuleOp([op := self.op.clone()], dict(module_of(self.op).attributes))
        return Kernel(op)


def close_region(
    body: Block, operands: Sequence[Value], results: Sequence[SSAValue], shape_env: ShapeEnv
) -> Op:
    """A detached region, of a block that takes `operands` and has yet to yield `results`."""
    body.add_op(yield_.create([list(map(Value, results))], ()))
    op = region.create([operands], [y.type for y in results])
    op.add_region(Region(body))
    # A kernel takes no empty tensor. Asking makes that an assumption, which the verifier needs.
    for type in dict.fromkeys((*body.arg_types, *(y for x in body.ops for y in x.result_types))):
        if isinstance(type, TensorType):
            shape_env.is_empty(type)
    return op


def regions(module: ModuleOp) -> list[Op]:
    return [op for op in functions.bodies(module) if op.operator is region]


def fused_ops(op: Operation) -> Iterator[Op]:
    """The regions and launches in an op, at any depth."""
    for block in (block for nested in op.regions for block in nested.blocks):
        for inner in block.ops:
            if isinstance(inner, Op) and is_fused(inner):
                yield inner
            elif inner.regions and not isinstance(inner, kernel.op_class):
                yield from fused_ops(inner)


def kernels(module: ModuleOp) -> list[Kernel]:
    return [Kernel(op) for op in module.ops if isinstance(op, Op) and op.operator is kernel]


def is_fused(op: Operation | None) -> bool:
    """Whether it is a region or a launch."""
    return isinstance(op, Op) and op.operator in (region, launch)


def kernel_of(op: Op) -> Kernel:
    """The kernel that a launch names."""
    name, kind = op.literals[0].name, kernel.op_class
    for symbol in listed(module_of(op).body.block):
        if isinstance(symbol, kind) and getattr(symbol.literals[0], "name", None) == name:
            return Kernel(symbol)
    raise InvalidIR(f"the module has no kernel @{name}")


def inputs_of(op: Operation) -> Sequence[SSAValue]:
    """The operands of a region or a launch, without its buffers."""
    return op.operands[: len(op.operands) - len(outs_of(op))]


def outs_of(op: Operation) -> Sequence[SSAValue]:
    count = len(op.literals[2]) if isinstance(op, Op) and op.operator is launch else 0
    return op.operands[len(op.operands) - count :]


def set_outs(op: Op, outs: Sequence[Value]) -> None:
    inputs = inputs_of(op)
    strides = (*layouts.operand_strides(op)[: len(inputs)], *[None] * len(outs))
    op.operands = [*inputs, *(buffer.ssa for buffer in outs)]
    op.properties["args"] = LiteralAttr.of((*op.literals[:2], (OPERAND,) * len(outs)))
    op.attributes[layouts.STRIDES] = LiteralAttr.of(strides)


def body_of(op: Op) -> Block:
    """The `prim` ops of a region, or those that a launch shares with its kernel's others."""
    return op.regions[0].block if op.operator is region else kernel_of(op).body


def own_body(op: Op) -> Block:
    """Like `body_of`, but for a launch a copy, whose ops have that launch's source lines."""
    if op.operator is region:
        return body_of(op)
    block = kernel_of(op).op.regions[0].clone().block
    for inner, location in zip(block.ops, places_of(op)[1:], strict=False):
        inner.location = location
    return block


def places_of(op: Op) -> list[Any]:
    """The location of a launch, and then that of each op of its kernel."""
    if isinstance(op.location, FusedLoc):
        return list(op.location.locations)  # pyright: ignore
    return [op.location, *(inner.location for inner in kernel_of(op).body.ops)]


def target_of(op: Operation) -> str | None:
    """The target of a kernel, of a launch's kernel, or of a library call."""
    if isinstance(op, Op) and op.operator is launch:
        return kernel_of(op).target
    name = op.attributes.get(TARGET)
    return name.data if isinstance(name, StringAttr) else None


def checks_values(op: Op) -> bool:
    """Whether a region or a launch fails at a bad index or a zero divisor."""
    return any(map(may_fail, functions.ops_of(body_of(op))))


def overwrites(op: Operation) -> Sequence[int | None]:
    stated = op.attributes.get(OVERWRITES) if is_fused(op) else None
    return stated.data.value if isinstance(stated, LiteralAttr) else ()


def label(body: Block) -> str:
    """An identifier made of the most telling kinds of computation in a block of `prim` ops."""
    ops = (op for op in functions.ops_of(body) if kind_of(op) not in (None, Kind.VIEW))
    names = list(dict.fromkeys(op.name.removeprefix("prim.") for op in ops))
    telling = sorted(names, key=lambda name: name in _COMMON)[:_MAX_IN_A_LABEL]
    words = ("fused", *(name for name in names if name in telling))
    return re.sub(r"\W", "_", "_".join(words), flags=re.ASCII)
