"""The `mem` dialect: the buffers, copies and frees that `bufferize` puts among a function's ops.

A tensor's memory is freed once no value refers to it. A view refers to that of its base.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Effect, Op, Parameter, location_of
from fulgurite.ir.op_verifier import verifier
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import memory

# On a module: `bufferize` has run, so these ops say all that happens to memory.
BUFFERIZED = "mem.bufferized"
# On an op that writes a few elements: it writes them into its first operand, an argument.
IN_PLACE = "mem.in_place"
# On an `aten.addmm` or an `aten.add`: it adds into its first operand, which nothing else reads.
ACCUMULATES = "mem.accumulates"

# An uninitialized buffer, for a kernel to write a result into.
alloc = Operator("mem.alloc", (Parameter("strides"),), None, effect=Effect.OBSERVABLE)

# Like `mem.alloc`, but in the memory of `x` if no other tensor refers to that when it runs.
reuse_if_unique = Operator(
    "mem.reuse_if_unique", (Parameter("x"), Parameter("strides")), None, effect=Effect.OBSERVABLE
)

# Like `mem.alloc`, but in the memory of `x`: an argument that a kernel updates in place.
reuse = Operator(
    "mem.reuse", (Parameter("x"), Parameter("strides")), None, effect=Effect.OBSERVABLE
)
BUFFERS = alloc, reuse_if_unique, reuse


@operator("mem.copy", memory.copy, effect=Effect.OBSERVABLE)
def copy(x: Value, strides: Strides | None = None) -> TensorType:
    """`x` in memory of its own."""
    require(is_tensor(x), f"needs a tensor, got {x}")
    require(strides is None or len(strides) == x.ndim, f"needs {x.ndim} strides, got {strides}")
    return x.type


@operator("mem.store", memory.store, effect=Effect.OBSERVABLE)
def store(targets: Sequence[Value], values: Sequence[Value]) -> Sequence[Attribute]:
    """The values, copied into the arguments that they replace, long before `torch.write_back`."""
    require(len(targets) == len(values), "needs a value for each target")
    for target, x in zip(targets, values, strict=True):
        require(is_tensor(target) and isinstance(target.ssa, BlockArgument), "takes arguments")
        require(x.ssa.type == target.type.replace(grad=False), f"cannot put {x} into {target}")
    return [x.type for x in values]


@operator("mem.free", effect=Effect.OBSERVABLE, variadic=True)
def free(*values: Value) -> Sequence[Attribute]:
    """The function lets go of these values, and does not use them again."""
    return ()


@operator("mem.commit", effect=Effect.OBSERVABLE)
def commit() -> Sequence[Attribute]:
    """If an op of @main fails before this one, the call has changed nothing."""
    return ()


@operator("mem.hand_over", effect=Effect.OBSERVABLE)
def hand_over(gradients: Sequence[Value], positions: Sequence[int]) -> Sequence[Attribute]:
    """Ends a stage of backward: autograd gets the results at `positions` now, and runs hooks."""
    return ()


def is_bufferized(module: ModuleOp) -> bool:
    return BUFFERIZED in module.attributes


def is_memory_op(op: Operation) -> bool:
    return op.name.startswith("mem.")


def given_up_by(call: Op) -> list[SSAValue]:
    """The operands that are freed just after a `func.call`. Its callee then holds them alone."""
    freed = call.next_op.operands if isinstance(call.next_op, free.op_class) else ()
    return [x for x in freed if x in call.operands]


def _verify_buffer(op: Op, module: ModuleOp) -> None:
    *reused, strides = op.arguments
    (buffer,) = op.values
    fits = buffer.is_tensor and len(strides) == buffer.ndim and not buffer.grad
    require(
        fits and layouts.is_dense(buffer.shape, strides, shape_env()),
        f"{op.name} gives a dense tensor without grad",
    )
    for x in reused:
        is_alike = is_tensor(x) and (x.dtype, x.device) == (buffer.dtype, buffer.device)
        require(is_alike, f"{op.name} cannot put {buffer} into {x}")
        is_argument = isinstance(x.ssa, BlockArgument)
        require(is_argument or op.operator is not reuse, "mem.reuse takes an argument")


for _buffer in BUFFERS:
    verifier(_buffer)(_verify_buffer)


@verifier(hand_over)
def _(op: Op, module: ModuleOp) -> None:
    assert op.parent is not None
    returned = functions.terminator(op.parent).operands
    is_right = all(position in range(len(returned)) for position in op.literals[1])
    require(
        is_right and [returned[position] for position in op.literals[1]] == list(op.operands),
        "mem.hand_over needs values that the function returns, and their positions there",
    )


@verifier(free)
def _(op: Op, module: ModuleOp) -> None:
    """The first of a block checks for all."""
    earlier = op.prev_op
    while earlier is not None and earlier.name != op.name:
        earlier = earlier.prev_op
    freed: set[SSAValue] = set()
    later = None if earlier else op
    while later is not None:
        if not freed.isdisjoint(later.operands):
            raise InvalidIR(f"{later.name} uses a value after mem.free", location_of(later))
        if later.name == op.name:
            freed.update(later.operands)
        later = later.next_op
