"""Drops saved values that a backward kernel can write on its way, such as a norm's output.

Library calls read these, so they have to reach memory once more. The minimum cut does not decide
this: it would drop every layer's input, and backward would then rebuild all of them together,
which saves nothing at the peak.

On CUDA a kernel takes as long as its traffic, so there the second write is not free, and is left
to a budget. A dequantized weight is dropped there too: saving it would undo the quantization.
"""

from collections.abc import Iterable, Set

from xdsl.ir import SSAValue

from fulgurite.dialects.torch.saving import is_packed
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.rematerialize.costs import Costs

_MAX_OPS, _MAX_LARGE_INPUTS = 64, 2
# An input is small if it has at most this fraction of the value's bytes.
_SMALL = 1 / 8


def without_cheap_recomputations(
    saved: Iterable[SSAValue], repeated: Iterable[Op], costs: Costs
) -> set[SSAValue]:
    kept = set(saved)
    operands = (x for op in repeated if not op.operator.is_view for x in op.operands)
    read = costs.read_by_kernels | set(map(functions.storage_root, operands))
    has_packed = any(map(is_packed, costs.block.args))
    for op in functions.ops_of(costs.block):
        if (
            len(op.results) != 1
            or (value := op.results[0]) not in kept
            or costs.is_saved_by_eager(value)
        ):
            continue
        is_on_cuda = costs.fuses(op) and op.values[0].device.type == "cuda"
        if not costs.fuses(op) or (is_on_cuda and not has_packed):
            continue
        if (inputs := _inputs(value, kept, costs)) is None:
            continue
        if _is_dequantized(value, inputs, costs):
            kept = (kept - {value}) | inputs
            continue
        small = _SMALL * costs.bytes_of(value)
        large = [x for x in inputs if costs.shape_env.bytes_of(x.type) > small]
        added = sum(costs.of_saving(x) or 0 for x in inputs - kept)
        is_read_anyway = all(x in kept and x in read for x in large)
        if is_read_anyway and len(large) <= _MAX_LARGE_INPUTS and added <= small and not is_on_cuda:
            kept = (kept - {value}) | inputs
    return kept


def _is_dequantized(value: SSAValue, inputs: Set[SSAValue], costs: Costs) -> bool:
    """Whether it follows from a quantized weight, and from arguments as small as its scales."""
    packed = {x for x in inputs if is_packed(x) and costs.is_saved_argument(x)}
    if not packed or any(producer(x) and Value(x).is_tensor for x in inputs):
        return False
    size = costs.shape_env.bytes_of
    is_wider = size(value.type) > max(size(x.type) for x in packed)
    return is_wider and sum(size(x.type) for x in inputs - packed) <= _SMALL * size(value.type)


def _inputs(value: SSAValue, kept: Set[SSAValue], costs: Costs) -> set[SSAValue] | None:
    """What one kernel would need to compute `value`. None if that takes too many ops."""
    inputs: set[SSAValue] = set()
    seen, waiting, count = {value}, [value], 0
    while waiting:
        op = producer(current := waiting.pop())
        if op is None or not costs.fuses(op) or (current in kept and current is not value):
            inputs.add(current)
            continue
        if op.operands and not op.operator.is_view:
            count += 1
        if count > _MAX_OPS:
            return None
        waiting += set(op.operands) - seen
        seen.update(op.operands)
    return inputs
