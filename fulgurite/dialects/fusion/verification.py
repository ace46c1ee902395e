"""The rules for regions, kernels and launches."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import mem
from fulgurite.dialects.fusion import (
    OVERWRITES,
    Kernel,
    inputs_of,
    kernel,
    kernel_of,
    launch,
    outs_of,
    overwrites,
    region,
    yield_,
)
from fulgurite.dialects.prim import kind_of
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import current_builder
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Op, producer
from fulgurite.ir.op_verifier import require_types, verifier
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, has_grad, is_extent
from fulgurite.ir.value import Value


def _verify_body(op: Op) -> Op:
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
    require_types(f"{owner} takes", block.arg_types, [x.type for x in inputs_of(op)])
    require_types(f"{owner} yields", last.operand_types if last else (), op.result_types)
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
    _verify_body(op)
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
        index is not None
        and buffer.operands[0] in (op.operands[index], undetached(op.operands[index]))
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
    results = _verify_body(op).operands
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
