"""An ATen call that has run on fake tensors, and the functional op that stands for it."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from fulgurite.capture.functionalize.out_of_place import out_of_place_variant, out_positions
from fulgurite.capture.functionalize.slot_table import SlotTable
from fulgurite.capture.zero_tensors import zeros_from
from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.dialects.torch.library import takes_any_layout
from fulgurite.ir import layouts
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten

RENAMED = {"_unsafe_view": "view", "_efficientzerotensor": "zeros"}
# It lays out a tangent like its primal.
_NEW_TANGENT = "_new_zeros_with_same_feature_meta"


@attrs.define
class Call:
    """Whether its results have grad is known only once autograd returns."""

    operator: Aten
    # The arguments as PyTorch has them, and as the IR has them.
    tensors: Sequence[Any]
    arguments: Sequence[Any]
    returned: Any
    grad_mode: bool
    # An operand requires grad for a reason that the IR does not have.
    has_unseen_history: bool
    gives_zeros: bool
    is_kept: bool = False

    @property
    def written(self) -> list[torch.Tensor]:
        leaves = flatten([self.tensors[index] for index in self.operator.written])
        return [tensor for tensor in leaves if tensor is not None]

    def emit(self, types: Sequence[Any], slots: SlotTable) -> Sequence[Value]:
        """The call's fresh results, and then the new value of each tensor that it wrote to."""
        operator = self.operator
        if self.gives_zeros or operator.short_name == _NEW_TANGENT:
            return [zeros_from(self.arguments, types[0])]
        if operator.short_name in RENAMED:
            operator = aten(RENAMED[operator.short_name])
        # `zero` has no gradient for complex numbers.
        stays = operator.short_name == "zero_" and types[0].dtype.is_complex
        if operator.written and not stays and (variant := out_of_place_variant(operator)):
            outs = out_positions(operator)
            op = variant.emit(_without(self.arguments, outs))
            pairs = list(zip(op.values, types, strict=True))
            # A reduction or a scan computes in the dtype of `out`, so its variant would not do.
            if not outs or variant.is_pointwise or all(x.dtype == type.dtype for x, type in pairs):
                _state_strides(op, _without(self.tensors, outs), slots)
                return [_converted(value, type) for value, type in pairs]
            op.detach()
            op.erase()
        op = operator.emit(self.arguments, types)
        _state_strides(op, self.tensors, slots)
        return op.values


def _without(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [item for index, item in enumerate(items) if index not in positions]


def _state_strides(op: Op, tensors: Sequence[Any], slots: SlotTable) -> None:
    assert isinstance(op.operator, Aten)
    if takes_any_layout(op.operator):
        return
    given = (slots[leaf].strides for leaf in flatten(tensors) if isinstance(leaf, torch.Tensor))
    strides = tuple(next(given) if Value(x).is_tensor else None for x in op.operands)
    if any(strides):
        op.attributes[layouts.STRIDES] = LiteralAttr.of(strides)


def _converted(value: Value, type: TensorType) -> Value:
    """An out-of-place result, as the tensor that the op wrote to holds it."""
    if value.dtype != type.dtype:
        if not torch.can_cast(value.dtype, type.dtype):
            raise Unsupported(f"a result of {value.dtype} is written to a tensor of {type.dtype}")
        value = aten("_to_copy")(value, dtype=type.dtype)
    if value.ndim != len(type.shape) or value.device != type.device:
        raise Unsupported(f"a result of {value} is written to a tensor of {type}")
    return view(value, type.shape)
