"""The `fusion` dialect: regions of `prim` ops, the kernels that they become, and launches."""

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import FusedLoc, LocationAttr, ModuleOp, NoneAttr, StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fulgurite.dialects import mem
from fulgurite.dialects.prim import Kind, kind_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import current_builder
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import OPERAND, FunctionRef, LiteralAttr
from fulgurite.ir.op import Effect, Op, Parameter, module_of, producer
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, has_grad, is_extent
from fulgurite.ir.value import Value
from fulgurite.ir.verifier import format_types, verifier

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

    def implement(self, op: Op) -> None:
        block = self.op.regions[1].block
        if block.first_op is not None:
            block.erase_op(block.first_op)
        block.add_op(op)

    def copy(self) -> "Kernel":
        """A copy in a module of its own."""
        ModuleOp([op := self.op.clone()], dict(module_of(self.op).attributes))
        return Kernel(op)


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
    for symbol in module_of(op).ops:
        if isinstance(symbol, kernel.op_class) and symbol.literals[0] == op.literals[0]:
            return Kernel(symbol)
    raise InvalidIR(f"the module has no kernel @{op.literals[0].name}")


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
    if isinstance(op.location, FusedLoc):
        for inner, location in zip(block.ops, list(op.location.locations)[1:], strict=False):  # pyright: ignore
            inner.location = location
    return block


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


def outline(module: ModuleOp) -> None:
    """Replace each region that names a target by a launch. Equal regions share one kernel."""
    tagged = [op for op in fused_ops(module) if op.operator is region and target_of(op)]
    taken = {func.sym_name.data for func in functions.all_functions(module)}
    taken |= {existing.name for existing in kernels(module)}
    made: dict[Hashable, Kernel] = {}
    for op in tagged:
        block, location = op.regions[0].block, op.location
        strides = _strides_of(block.args, layouts.operand_strides(op))
        result_strides = _strides_of(op.results, layouts.result_strides(op))
        key = target_of(op), strides, result_strides, _structure(block)
        if key not in made:
            names = (f"{label(block)}_{number}" for number in itertools.count())
            taken.add(name := next(name for name in names if name not in taken))
            symbol = kernel.create([FunctionRef(name), strides, result_strides], ())
            symbol.add_region(op.detach_region(0))
            symbol.add_region(Region(Block()))
            symbol.attributes[TARGET], symbol.location = op.attributes[TARGET], location
            module.body.block.add_op(symbol)
            made[key] = Kernel(symbol)
        elif (own := _locations(block)) != _locations(made[key].body):
            location = FusedLoc((location, *own), NoneAttr())
        inputs = list(map(Value, op.operands))
        new = launch.create([made[key].op.literals[0], inputs, ()], op.result_types)
        new.location = location
        new.attributes[layouts.STRIDES] = LiteralAttr.of(strides)
        new.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(result_strides)
        new.attributes.update((k, v) for k, v in op.attributes.items() if k == OVERWRITES)
        assert op.parent is not None
        op.parent.insert_op_before(new, op)
        functions.replace_op(op, new.results)


def erase_unused_kernels(module: ModuleOp) -> None:
    if defined := kernels(module):
        used = {op.literals[0].name for op in fused_ops(module) if op.operator is launch}
        for unused in (candidate for candidate in defined if candidate.name not in used):
            module.body.block.erase_op(unused.op)


def _strides_of(
    values: Iterable[SSAValue], stated: Iterable[Strides | None]
) -> tuple[Strides | None, ...]:
    return tuple(
        strides or layouts.dense_strides(x.type.shape) if isinstance(x.type, TensorType) else None
        for x, strides in zip(values, stated, strict=True)
    )


def _structure(block: Block) -> Hashable:
    numbers: dict[SSAValue, int] = {arg: index for index, arg in enumerate(block.args)}
    steps: list[Hashable] = []
    for op in block.ops:
        steps.append((op.name, op.properties["args"], tuple(numbers[x] for x in op.operands)))
        numbers.update((result, len(numbers)) for result in op.results)
    return tuple(block.arg_types), tuple(steps)


def _locations(block: Block) -> list[LocationAttr]:
    return [op.location for op in block.ops]


def _verify_body(op: Op, module: ModuleOp) -> Op:
    """Returns the block's yield."""
    block = op.regions[0].block
    last = block.last_op
    if not isinstance(last, Op) or last.operator is not yield_:
        raise InvalidIR(f"{op.name} must end in fusion.yield")
    types = (*block.arg_types, *last.operand_types)
    require(not any(map(has_grad, types)), "a kernel has no gradient: run autodiff before fuse")
    require(
        last.operands and all(isinstance(type, TensorType) for type in last.operand_types),
        f"{op.name} must yield tensors",
    )
    require(
        all(isinstance(type, TensorType | ScalarType) for type in block.arg_types),
        f"{op.name} takes only tensors and scalars",
    )
    used = dict.fromkeys((*types, *(type for inner in block.ops for type in inner.result_types)))
    tensors = [type for type in used if isinstance(type, TensorType)]
    require(len({type.device for type in tensors}) == 1, f"a {op.name} works on one device")
    require(
        not any(map(current_builder().facts.is_empty, tensors)), f"a {op.name} has no empty tensors"
    )
    for inner in block.ops:
        if inner is not last and kind_of(inner) is None:
            allowed = inner.name in ("torch.constant", "torch.size")
            require(allowed, f"{op.name} holds only prim ops, found {inner.name}")
    return last


def _verify_use(op: Op, block: Block, owner: str) -> None:
    last = block.last_op
    for what, inside, outside in (
        ("takes", block.arg_types, [x.type for x in inputs_of(op)]),
        ("yields", last.operand_types if last else (), op.result_types),
    ):
        if tuple(inside) != tuple(outside):
            raise InvalidIR(f"{owner} {what} {format_types(inside)}, not {format_types(outside)}")
    reused = overwrites(op)
    require(
        isinstance(reused, tuple)
        and len(reused) in (0, len(op.results))
        and all(
            index is None or (type(index) is int and 0 <= index < len(block.args))
            for index in reused
        ),
        f"{OVERWRITES} needs the position of an operand, or none, for each result",
    )


@verifier(region)
def _(op: Op, module: ModuleOp) -> None:
    _verify_body(op, module)
    _verify_use(op, op.regions[0].block, "the block of fusion.region")


@verifier(launch)
def _(op: Op, module: ModuleOp) -> None:
    require(isinstance(op.literals[0], FunctionRef), "fusion.launch names its kernel, as in @k")
    callee = kernel_of(op)
    _verify_use(op, callee.body, f"@{callee.name}")
    count = len(callee.strides)
    stated = tuple(layouts.operand_strides(op))[:count], tuple(layouts.result_strides(op))
    require(
        stated == (callee.strides, callee.result_strides),
        f"{layouts.STRIDES} and {layouts.RESULT_STRIDES} must be those of @{callee.name}",
    )
    if outs := outs_of(op):
        require(len(outs) == len(op.results), "fusion.launch needs a buffer for each result")
        allowed = overwrites(op) or [None] * len(outs)
        for given in zip(outs, op.results, callee.result_strides, allowed, strict=True):
            _verify_out(op, *given)


def _verify_out(op: Op, out: SSAValue, result: SSAValue, strides: Strides, index: Any) -> None:
    buffer = producer(out)
    fits = buffer and buffer.operator in mem.BUFFERS and buffer.literals[-1] == strides
    require(fits and out.type == result.type, "a result needs a buffer of its type and strides")
    assert buffer is not None
    is_allowed = not buffer.operands or (
        index is not None and buffer.operands[0] is op.operands[index]
    )
    require(is_allowed, f"a buffer can reuse only the operand that {OVERWRITES} names")
    require(list(functions.users(out)) == [op], "a buffer serves one result")


@verifier(kernel)
def _(op: Op, module: ModuleOp) -> None:
    require(op.parent_op() is module, "fusion.kernel stands beside the functions of a module")
    require(isinstance(op.literals[0], FunctionRef), "fusion.kernel needs a name, as in @k")
    require(not op.results and not op.operands, "fusion.kernel has no operands or results")
    view, shape_env = Kernel(op), ShapeEnv(module)
    require(kernel_of(op) == view, f"@{view.name} is defined twice")
    results = _verify_body(op, module).operands
    for values, stated in ((view.body.args, view.strides), (results, view.result_strides)):
        fits = isinstance(stated, tuple) and len(stated) == len(values)
        require(
            fits and all(_fit(*pair, shape_env) for pair in zip(values, stated, strict=True)),
            f"@{view.name} needs the strides of each tensor, and none for a scalar",
        )
    for value, strides in zip(map(Value, results), view.result_strides, strict=True):
        require(layouts.is_dense(value.shape, strides, shape_env), "a kernel's results are dense")
    second = op.regions[1].block
    require(
        second.first_op is second.last_op and not second.args,
        "the second block of fusion.kernel holds one op at most",
    )


def _fit(value: SSAValue, strides: object, shape_env: ShapeEnv) -> bool:
    if not isinstance(value.type, TensorType):
        return strides is None
    is_ranked = isinstance(strides, tuple) and len(strides) == len(value.type.shape)
    return is_ranked and all(is_extent(shape_env.hint(stride)) for stride in strides)  # pyright: ignore
