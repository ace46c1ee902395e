"""The JVP or the batching of an ATen op, got by recording what PyTorch's own rule does."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Effect, Op, argument_for, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.passes.transforms.sketches import Sketch, emit_copy, passed_operands
from fulgurite.torch_internals import modes
from fulgurite.torch_internals.transforms import forward_mode

# From an op and the tangents of its operands to those of its results. None stands for zero.
Linearization = Callable[[Op, Sequence[Value | None]], Sequence[Value | None]]


@contextmanager
def _recording(sketch: Sketch, *, tracks_grad: bool) -> Iterator[Recorder]:
    recorder = Recorder(sketch.builder, tracks_grad=tracks_grad, sees_user_code=False)
    try:
        with (
            modes.outside_of_transforms(),
            internals.without_dispatch_modes(),
            internals.autograd_available(),
            recorder.recording(),
        ):
            yield recorder
    except (RuntimeError, TypeError) as error:
        raise Unsupported(str(error).partition("\n")[0]) from error
    sketch.commit()


def _fake(recorder: Recorder, sketch: Sketch, x: SSAValue, strides: layouts.Strides | None) -> Any:
    if x in sketch.symbols:
        return recorder.bind_scalar(Value(x), sketch.symbols[x])
    return (
        recorder.bind(Value(x), strides) if Value(x).is_tensor else expression_of(argument_for(x))
    )


def _run(recorder: Recorder, op: Op, fakes: Sequence[Any]) -> list[Any]:
    assert isinstance(op.operator, Aten)
    given = iter(fakes)
    arguments = map_arguments(recorder.fakes.number, op.substitute(lambda _: next(given)))
    return op.operator.dispatch_on_copies(*arguments)


def forward_formula(op: Op, active: Sequence[bool]) -> Linearization:
    """For ops like `op`, in which the `active` operands have a tangent."""
    sketch = Sketch()
    copy, strides = sketch.copy(op, keeps_grad=True), layouts.operand_strides(op)
    results = [sketch.parameter(type).ssa for type in op.result_types]
    # A formula may detach, which shows only where there is `grad`.
    with forward_mode(), _recording(sketch, tracks_grad=True) as recorder:
        fakes = [
            _fake(recorder, sketch, *pair) for pair in zip(copy.operands, strides, strict=True)
        ]
        for index in itertools.compress(itertools.count(), active):
            tangent = recorder.bind(sketch.parameter(op.operands[index].type), strides[index])
            fakes[index] = forward_ad.make_dual(fakes[index], tangent)
        outputs = _run(recorder, copy, fakes)
        primals = map_arguments(recorder.read, outputs)
        tangents = [
            recorder.read(forward_ad.unpack_dual(dual).tangent) if y.grad else None
            for y, dual in zip(op.values, outputs, strict=True)
        ]
    func = sketch.function(filter(None, tangents))
    _reuse_results(func, primals, results)
    present = [tangent is not None for tangent in tangents]

    def emit(op: Op, given: Sequence[Value | None]) -> list[Value | None]:
        found = iter(emit_copy(func, (*passed_operands(op), *op.values, *filter(None, given))))
        return [next(found) if is_present else None for is_present in present]

    return emit


def _reuse_results(func: FuncOp, primals: Sequence[Value | None], results: Any) -> None:
    """The op has run already. Running it again would also draw other random numbers."""
    for primal, result in zip(primals, results, strict=True):
        if (op := producer(primal)) is not None and op.parent is func.body.block:
            assert primal is not None
            primal.ssa.replace_all_uses_with(result)
    for op in reversed(functions.body(func)):
        if all(y.first_use is None for y in op.results):
            func.body.block.erase_op(op)
        elif op.effect is not Effect.NONE:
            raise Unsupported("its forward-mode formula would repeat its effects")


def batching_rule(
    op: Op, batched: Sequence[bool], wanted: Sequence[bool], size: Size, randomness: str
) -> FuncOp:
    """From the `passed_operands` of an op like `op` to its `wanted` results, with the batch."""
    sketch = Sketch()
    copy = sketch.copy(op, keeps_grad=False)
    with _recording(sketch, tracks_grad=False) as recorder:
        fakes = [
            _fake(recorder, sketch, x, _strides(x, strides, is_batched))
            for x, strides, is_batched in zip(
                copy.operands, layouts.operand_strides(op), batched, strict=True
            )
        ]

        def for_one(_: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
            given = iter(tensors)
            own = [next(given) if has else x for x, has in zip(fakes, batched, strict=True)]
            return list(itertools.compress(_run(recorder, copy, own), wanted))

        # A random op may have no operand that tells the size.
        whole = torch.empty([recorder.fakes.number(size)]), *itertools.compress(fakes, batched)
        results = list(map(recorder.read, torch.vmap(for_one, randomness=randomness)(*whole)))
    return sketch.function(results)


def _strides(x: SSAValue, stated: layouts.Strides | None, is_batched: bool) -> Any:
    """A batched operand is contiguous, unless its op states a layout without symbols."""
    if not is_batched:
        return stated
    shape = Value(x).shape[1:]
    if stated is None or sizes.symbols_in((shape, stated)) or 0 in shape:
        return None
    return layouts.last_offset(shape, stated) + 1, *stated
