import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.prim.base import STORED
from fulgurite.dialects.prim.lookups import needs_an_order
from fulgurite.dialects.prim.views import broadcast_to
from fulgurite.dialects.torch.aten import full_name
from fulgurite.dialects.torch.autograd import detach
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS, Declined
from fulgurite.dialects.torch.decompositions.base import decline_if, on_device, stays_within
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.dialects.torch.library import LIBRARY_CALL, is_custom
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.contracts import Property
from fulgurite.ir.errors import Undecided
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.remarks import remark, remarks_of
from fulgurite.ir.rules import call_rule, checked_results
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, has_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.chunking import chunk_marked_matmuls, ops_on_logits
from fulgurite.passes.expansion import expand_for_kernels
from fulgurite.passes.float8 import expand_float8
from fulgurite.passes.flow.outlining import outline_regions
from fulgurite.passes.narrow_indices import READS_INDICES, narrow_indices
from fulgurite.runtime.functions import flatten

# Beside a device's tensors, these take a CPU tensor with no dimensions as a scalar.
_TAKES_HOST_SCALARS = {
    full_name(f"{name}.Tensor")
    for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
}
_warned: set[str] = set()


def _undecomposed(module: ModuleOp) -> Op | None:
    """Rules decline ops, so ATen ops may stay. Only a module with nothing else is tried anew."""
    ops = functions.bodies(module)
    if any(prim.kind_of(op) or fusion.is_fused(op) for op in ops):
        return None
    if any(left.by == Decompose.name for left in remarks_of(module)):
        return None
    trial = module.clone()
    computing = (op for op in functions.bodies(trial) if not op.operator.is_view)
    return next((op for op in computing if not decompose_op(trial, op, None)), None)


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Rewrite ATen ops that are worth fusing to `prim` ops.

    An op with `grad` is rewritten only if its rule keeps the gradient exactly. With `target`
    (a name, or `auto`), an op stays unless that target can fuse it: unfused `prim` ops are slow.
    It first makes a function of each region of a branch or a loop, and last forms the loops that
    `chunk-loss` has asked for.
    """

    name = "decompose"
    establishes = Property("the ops that are worth fusing are `prim` ops", _undecomposed)

    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expand_for_kernels(op)
        outline_regions(op)
        for func in functions.all_functions(op):
            # A reference stays as captured, except that it must sample what forward does.
            is_reference = functions.REFERENCE in func.attributes
            if not is_reference:
                expand_float8(func, self.target)
            for block in functions.blocks(func) if is_reference else [func.body.block]:
                decompose_ops(op, functions.ops_of(block), self.target, only_random=is_reference)
                functions.erase_dead_ops(block)
        # Chunks save their memory even where no target fuses their ops.
        decompose_ops(op, [x for x in ops_on_logits(op) if x.name in DECOMPOSITIONS], None)
        chunk_marked_matmuls(op)


def decompose_ops(
    module: ModuleOp, ops: Sequence[Op], target: str | None, *, only_random: bool = False
) -> None:
    # Last to first, so that a rule still sees the ATen ops that feed it.
    for op in reversed(ops):
        if all(y.first_use is None for y in op.results) and op.effect is Effect.NONE:
            op.detach()
            op.erase()
        elif (only_random and op.effect is not Effect.RANDOM) or LIBRARY_CALL in op.attributes:
            continue
        elif (reason := decompose_op(module, op, target)) and not (prim.kind_of(op) or op.regions):
            remark(op, reason, unfused=True)
            if op.operator is READS_INDICES:
                narrow_indices(op, target)


def decompose_op(module: ModuleOp, op: Op, wanted: str | None) -> str | None:
    """Replace `op` by what its rule emits, or say why it stays."""
    if op.name not in DECOMPOSITIONS:
        return f"there is no decomposition for this {'custom op' if is_custom(op) else 'op'}"
    rule, exact_gradient, takes_empty = DECOMPOSITIONS[op.name]
    types, has_history = op.result_types, any(map(has_grad, op.result_types))
    from_host = _host_scalars(op)
    given = [x.type for x in op.operands if Value(x) not in from_host]
    device = _device_of((*given, *types), takes_empty, ShapeEnv(module))
    if isinstance(device, str):
        return device
    if has_history and not exact_gradient:
        return "its decomposition would change its gradient: run autodiff before decompose"
    target = None if wanted is None else targets.choose(wanted, device)
    if isinstance(target, str):
        _warn_once(f"Fulgurite runs {device.type} ops through ATen, unfused: {target}")
        return f"there is no target for {device.type}: {target}"
    scratch, reason = Block(), "its decomposition leaves these arguments to ATen"
    builder = Builder(module, scratch)
    builder.provenance = Provenance.of(op)
    try:
        with builder:
            decline_if(not _integers_fit(op))
            moved = {x: on_device(x, device) for x in from_host}
            arguments = [moved.get(x, x) if is_tensor(x) else x for x in op.arguments]
            what, out = f"the decomposition of {op.name}", types[0] if len(types) == 1 else types
            decline_if((made := call_rule(rule, what, out, *arguments)) is None)
            made = checked_results(made, types, what)
            values = [_as_result(*pair) for pair in zip(made, op.results, strict=True)]
        prims = [new for new in functions.ops_of(scratch) if prim.kind_of(new)]
        if wanted is not None:
            fused = list(filter(_needs_fusing, prims))
            target = targets.choose(wanted, device, ops=fused)
            if not isinstance(target, str) and (refusal := targets.unsupported(target, fused)):
                reason = f"the {target.name} target refuses it: {refusal}"
                raise Declined
        # As a mere alias of its operand, a copy would lose its place in the history.
        decline_if(has_history and not op.operator.is_view and not prims)
    except (Declined, Undecided):
        scratch.erase(safe_erase=False)
        return reason
    assert op.parent is not None
    for new in list(scratch.ops):
        new.detach()
        op.parent.insert_op_before(new, op)
    functions.replace_op(op, values)
    return None


def _needs_fusing(op: Op) -> bool:
    if op.operator is prim.reduce:  # A target gets its expansion.
        return False
    # On a GPU an ordered scatter is a library call, as is the op that it comes from.
    return not needs_an_order(op) or op.values[0].device.type == "cpu"


def _host_scalars(op: Op) -> list[Value]:
    if op.name not in _TAKES_HOST_SCALARS or op.values[0].device.type != "cuda":
        return []
    tensors = filter(is_tensor, map(Value, op.operands))
    return [x for x in tensors if x.ndim == 0 and x.device.type == "cpu" and x.dtype in STORED]


def _integers_fit(op: Op) -> bool:
    """Whether a kernel's 64 bits hold the op's Python ints."""
    counts = [t.numel for t in (*op.operand_types, *op.result_types) if isinstance(t, TensorType)]

    def fits(x: Any) -> bool:
        is_scalar = isinstance(x, Value) and not x.is_tensor and x.dtype == torch.int64
        if type(x) is not int and not is_scalar:
            return True
        size: Any = expression_of(x)
        # A tensor's size, or a product of a tensor's sizes, needs no assumption.
        is_count = sizes.is_symbolic(size) and sizes.provably_le(0, size)
        is_count = is_count or (sizes.depends_on_data(size) and size.is_Symbol)
        if is_count and (size.is_Symbol or any(sizes.provably_le(size, n) for n in counts)):
            return True
        return stays_within(x, torch.int64)

    return all(map(fits, flatten(op.arguments)))


def _device_of(
    types: Sequence[Attribute], takes_empty: bool, shape_env: ShapeEnv
) -> torch.device | str:
    """The one device of an op's tensors, or why `prim` ops cannot hold all of its values."""
    tensors = [type for type in types if isinstance(type, TensorType)]
    dtypes = [type.dtype for type in tensors if type.dtype not in STORED]
    dtypes += (t.dtype for t in types if isinstance(t, ScalarType) and t.dtype.is_complex)
    if dtypes:
        return f"kernels do not compute with {dtypes[0]}"
    if len(devices := {type.device for type in tensors}) != 1:
        return f"it mixes devices: {' and '.join(sorted(map(str, devices)))}"
    # What is empty only in the example still has a symbolic size, which no rule expects.
    if not all(takes_empty and 0 in type.shape for type in tensors if shape_env.is_empty(type)):
        return "it works on an empty tensor"
    return devices.pop()


def _as_result(value: Any, result: SSAValue) -> SSAValue:
    if not isinstance(result.type, TensorType):
        decline_if(result.first_use is not None)
        return result
    value = broadcast_to(value.to(result.type.dtype), result.type.shape)
    decline_if(result.type.grad and not value.grad)
    return (value if result.type.grad else detach(value)).ssa


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)
