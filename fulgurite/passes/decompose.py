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
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import STORED
from fulgurite.dialects.prim.views import broadcast_to
from fulgurite.dialects.torch.aten import full_name
from fulgurite.dialects.torch.autograd import detach
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS, Declined
from fulgurite.dialects.torch.decompositions.base import decline_if, on_device, stays_within
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, has_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime.functions import flatten

# Beside a device's tensors, these take a CPU tensor with no dimensions as a scalar.
_TAKES_HOST_SCALARS = {
    full_name(f"{name}.Tensor")
    for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
}
_warned: set[str] = set()


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Rewrite ATen ops that are worth fusing to `prim` ops.

    An op with `grad` is rewritten only if its rule keeps the gradient exactly. With `target`
    (a name, or `auto`), so is only what that target can fuse, since unfused `prim` ops are slow.
    """

    name = "decompose"

    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.all_functions(op):
            # A reference stays as captured, except that it must draw what forward draws.
            is_reference = functions.REFERENCE in func.attributes
            # Last to first, so that a rule still sees the ATen ops that feed it.
            for each in reversed(functions.body(func)):
                unused = all(result.first_use is None for result in each.results)
                may_change = not is_reference or each.effect is Effect.RANDOM
                if unused and each.effect is Effect.NONE:
                    func.body.block.erase_op(each)
                elif each.name in DECOMPOSITIONS and may_change:
                    self._decompose(op, each)
            functions.erase_dead_ops(func.body.block)

    def _decompose(self, module: ModuleOp, op: Op) -> None:
        rule, exact_gradient, takes_empty = DECOMPOSITIONS[op.name]
        types, has_history = op.result_types, any(map(has_grad, op.result_types))
        from_host = _host_scalars(op)
        given = [x.type for x in op.operands if Value(x) not in from_host]
        device = _device_of((*given, *types), takes_empty, ShapeEnv(module))
        if device is None or (has_history and not exact_gradient):
            return
        target = None if self.target is None else targets.choose(self.target, device)
        if isinstance(target, str):
            _warn_once(f"Fulgurite runs {device.type} ops through ATen, unfused: {target}")
            return
        scratch = Block()
        builder = Builder(module, scratch)
        builder.provenance = Provenance.of(op)
        try:
            with builder:
                decline_if(not _integers_fit(op))
                moved = {x: on_device(x, device) for x in from_host}
                arguments = [moved.get(x, x) if is_tensor(x) else x for x in op.arguments]
                made = rule(types[0] if len(types) == 1 else tuple(types), *arguments)
                made = [made] if isinstance(made, Value) else made
                values = [_as_result(*pair) for pair in zip(made, op.results, strict=True)]
            prims = [new for new in functions.ops_of(scratch) if prim.kind_of(new)]
            decline_if(target is not None and any(map(target.refusal, prims)))
            # As a mere alias of its operand, a copy would lose its place in the history.
            decline_if(has_history and not op.operator.is_view and not prims)
        except Declined:
            scratch.erase(safe_erase=False)
            return
        assert op.parent is not None
        for new in list(scratch.ops):
            new.detach()
            op.parent.insert_op_before(new, op)
        functions.replace_op(op, values)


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
        if is_count and (size.is_Symbol or any(sizes.provably_le(size, n) for n in counts)):
            return True
        return stays_within(x, torch.int64)

    return all(map(fits, flatten(op.arguments)))


def _device_of(
    types: Sequence[Attribute], takes_empty: bool, shape_env: ShapeEnv
) -> torch.device | None:
    """The one device of an op's tensors, if `prim` ops can hold all of its values."""
    tensors = [type for type in types if isinstance(type, TensorType)]
    devices = {type.device for type in tensors}
    # What is empty only in the example still has a symbolic size, which no rule expects.
    empty = (type for type in tensors if shape_env.is_empty(type))
    fits = all(takes_empty and 0 in type.shape for type in empty)
    is_stored = all(type.dtype in STORED for type in tensors)
    is_real = not any(isinstance(type, ScalarType) and type.dtype.is_complex for type in types)
    return devices.pop() if fits and is_stored and is_real and len(devices) == 1 else None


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
