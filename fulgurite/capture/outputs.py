"""The end of @main: results, writes to arguments, and the views that the caller gets."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.capture.functionalize.slots import Slot
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.autograd import detach
from fulgurite.ir import layouts, sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import producer
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals.transforms import is_wrapper

_UNVERSIONED = re.compile(
    r"_native_batch_norm_legit|_batch_norm_with_update|_fused_(adam|sgd|adagrad)"
)


def emit_outputs(recorder: Recorder, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Value]:
    """What @main returns. Everything is computed before the first write or view is emitted."""
    if any(isinstance(y, torch.Tensor) and is_wrapper(y) for y in outputs):
        raise Unsupported(
            "a tensor from inside a transform outlives the graph, as in vjp's closure"
        )
    tensors = {recorder.slot(y): y for y in outputs if isinstance(y, torch.Tensor)}
    for slot, tensor in tensors.items():
        if slot.memory.is_zero_tensor:
            raise Unsupported("it returns one of forward mode's ZeroTensors, which hold no memory")
        if slot.view is not None and slot.memory.writes:
            _check_history(tensor)
    values = {slot: slot.read() for slot in tensors}
    returned = [None if isinstance(y, torch.Tensor) else _scalar(recorder.read(y)) for y in outputs]
    used = {slot: x for slot, x in values.items() if x.grad and x.ssa.first_use is not None}
    sharers = Counter(slot.memory for slot in tensors)

    visible: dict[Slot, Value] = {}
    for slot, tensor in tensors.items():
        if slot.memory.argument is None:
            alone = sharers[slot.memory] == 1 and tensor.requires_grad == values[slot].grad
            owner = slot if alone and _covers_its_memory(recorder, slot) else slot.root
            if owner not in visible:
                inference = slot.memory.is_inference
                value = owner.read()
                result = boundary.result(value, _strides_of(owner), inference=inference)
                visible[owner] = _placed_like(value, result)

    arguments = [recorder.slot(x) for x in inputs if isinstance(x, torch.Tensor)]
    written = {slot: _new_contents(slot) for slot in arguments if slot.memory.writes}
    for slot in arguments:
        assert slot.memory.argument is not None
        visible[slot] = slot.memory.argument
    for slot, new in written.items():
        tracked = slot.memory.has_tracked_write
        unseen = slot.memory.hidden_writes + _unversioned_writes(slot.read())
        hidden = not tracked and unseen >= slot.memory.writes
        visible[slot] = _placed_like(new, boundary.write_back(visible[slot], new, tracked, hidden))

    for slot, tensor in tensors.items():
        explained = values[slot].grad or not tensor.requires_grad or slot.view or slot in arguments
        if _replay(slot, visible, used).grad != values[slot].grad or not explained:
            raise Unsupported("an output has a history of its own, apart from the memory it views")
    return [value or visible[recorder.slot(y)] for y, value in zip(outputs, returned, strict=True)]


def _strides_of(slot: Slot) -> layouts.Strides:
    """A size from data may be 0, which all ops but `nonzero` count as 1 in a stride."""
    names = sizes.data_symbols_in(slot.strides)
    if not names or made_by(slot.root.read(), aten("nonzero")):
        return slot.strides
    least = {x: sizes.call("max", x, 1) for x in map(sizes.symbol, names)}
    return tuple(x.xreplace(least) if sizes.is_symbolic(x) else x for x in slot.strides)


def _check_history(view: torch.Tensor) -> None:
    try:
        _ = view.grad_fn
    except RuntimeError:
        raise Unsupported(
            "it returns a view that a write has left without a valid history"
        ) from None


def _scalar(number: Any) -> Value:
    if isinstance(number, Value):
        return number
    if sizes.is_symbolic(number):
        return scalars.size(number)
    if isinstance(number, int | float):
        return scalars.constant(number)
    raise Unsupported(f"it returns a {type(number).__name__}")


def _covers_its_memory(recorder: Recorder, slot: Slot) -> bool:
    """Such a view can stand for its base, and so stays on the path of gradients through it."""
    own, base = slot.type, slot.root.type
    dense = layouts.is_dense(own.shape, slot.strides, recorder.builder.facts)
    return dense and (own.numel, own.dtype) == (base.numel, base.dtype)


def _new_contents(argument: Slot) -> Value:
    value = argument.read()
    new = value if argument.memory.has_tracked_write else _placed_like(value, detach(value))
    return _placed_like(value, boundary.result(new))


def _placed_like(source: Value, made: Value) -> Value:
    """What ends @main belongs to the op that computed its value, and not to the last line."""
    if (origin := producer(source)) and (op := producer(made)) and op.next_op is None:
        op.location = origin.location
    return made


def _unversioned_writes(value: Value) -> int:
    """How many of the last writes that led to `value` came from kernels that bump no version."""
    op = producer(detach(value))
    if (
        op is None
        or not isinstance(op.operator, Aten)
        or not _UNVERSIONED.match(op.operator.short_name)
    ):
        return 0
    before = flatten([op.arguments[index] for index in op.operator.written])
    after = op.values[len(op.results) - len(before) :]
    return sum(
        1 + _unversioned_writes(x) for x, y in zip(before, after, strict=True) if y == detach(value)
    )


def _replay(slot: Slot, visible: dict[Slot, Value], used: dict[Slot, Value]) -> Value:
    if slot not in visible:
        assert slot.view is not None
        if slot.pinned:
            raise Unsupported("it returns a view of a new leaf, or one that a custom Function made")
        view, base = slot.view, _replay(slot.view.parent, visible, used)
        item = None if view.operator.gives_one_tensor else slot.item
        arguments = [
            base,
            str(view.operator.overload),
            view.arguments,
            item,
            view.tracked,
            used.get(slot),
        ]
        type = slot.type.replace(grad=base.grad and view.passes_gradient)
        (visible[slot],) = boundary.alias.emit(arguments, [type]).values
    return visible[slot]
