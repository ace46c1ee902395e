"""The JVP or the batching of an ATen op, got by recording what PyTorch's own rule does."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.aten import Aten, aten, map_arguments
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Effect, Op, argument_for, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import Batch
from fulgurite.ir.value import Value
from fulgurite.passes.transforms.sketches import (
    Sketch,
    dense_layouts,
    emit_copy,
    key_of,
    passed_operands,
)
from fulgurite.torch_internals import modes
from fulgurite.torch_internals.transforms import forward_mode, has_batching_rule

# Eager calls `native_batch_norm` for these, and only that has a batching rule. It takes what they
# lack at this position.
_BATCH_NORMS = {
    aten("_native_batch_norm_legit_no_training"): (5, [False]),
    aten("_native_batch_norm_legit.no_stats"): (3, [None, None]),
}


def can_batch(operator: Aten) -> bool:
    return operator in _BATCH_NORMS or has_batching_rule(operator.overload)


class _Recorded(NamedTuple):
    func: FuncOp
    # For each result of the op, whether the function gives something.
    present: Sequence[bool]

    def emit(self, *arguments: Value) -> list[Value | None]:
        found = iter(emit_copy(self.func, arguments))
        return [next(found) if is_present else None for is_present in self.present]


class Recordings:
    """Records each distinct op once. A method gives `NotImplemented` where PyTorch cannot help."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Recorded | None] = {}

    def tangents(self, op: Op, given: Sequence[Value | None]) -> Any:
        """Emit those of the results, from those of the operands. None stands for zero."""
        found = self._find(_forward_formula, op, tuple(x is not None for x in given))
        arguments = *passed_operands(op), *op.values, *filter(None, given)
        return found.emit(*arguments) if found else NotImplemented

    def batched(self, op: Op, batch: Batch, wanted: tuple[bool, ...], randomness: str) -> Any:
        """Emit the `wanted` results with the batch, which some of the operands have."""
        members = tuple(Value(x) in batch for x in op.operands)
        found = self._find(_batching_rule, op, members, wanted, batch.size, randomness)
        return found.emit(*passed_operands(op)) if found else NotImplemented

    def _find(self, record: Callable[..., _Recorded], op: Op, *options: Any) -> _Recorded | None:
        if (key := key_of(op, *options)) not in self._known:
            self._known[key] = None
            # Many of PyTorch's rules take no symbolic sizes.
            is_symbolic = functions.symbols_of(op) or sizes.symbols_in(options)
            for is_static in (False, True) if is_symbolic else (False,):
                with suppress(Unsupported):
                    recorded = record(sketch := Sketch(is_static=is_static), op, *options)
                    sketch.commit()
                    self._known[key] = recorded
                    break
        return self._known[key]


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


def _fake(recorder: Recorder, sketch: Sketch, x: SSAValue, strides: layouts.Strides | None) -> Any:
    if x in sketch.symbols:
        return recorder.bind_scalar(Value(x), sketch.symbols[x])
    if Value(x).is_tensor:
        return recorder.bind(Value(x), sketch.sizes(strides))
    return expression_of(argument_for(x))


def _run(recorder: Recorder, sketch: Sketch, op: Op, fakes: Sequence[Any]) -> list[Any]:
    operator, given = op.operator, iter(fakes)
    assert isinstance(operator, Aten)
    arguments = sketch.sizes(op.substitute(lambda _: next(given)))
    if operator in _BATCH_NORMS:
        position, lacking = _BATCH_NORMS[operator]
        operator, arguments[position:position] = aten("native_batch_norm"), lacking
    return operator.dispatch_on_copies(*map_arguments(recorder.fakes.number, arguments))


def _forward_formula(sketch: Sketch, op: Op, active: Sequence[bool]) -> _Recorded:
    # A formula may detach, which shows only where there is `grad`.
    operands = list(zip(sketch.operands(op, keeps_grad=True), dense_layouts(op), strict=True))
    results = list(map(sketch.parameter, op.result_types))
    with forward_mode(), _recording(sketch, tracks_grad=True) as recorder:
        fakes = [_fake(recorder, sketch, *operand) for operand in operands]
        for index in itertools.compress(itertools.count(), active):
            tangent = sketch.parameter(op.operands[index].type).ssa
            dual = fakes[index], _fake(recorder, sketch, tangent, operands[index][1])
            fakes[index] = forward_ad.make_dual(*dual)
        outputs = _run(recorder, sketch, op, fakes)
        primals = map_arguments(recorder.read, outputs)
        tangents = [
            recorder.read(forward_ad.unpack_dual(dual).tangent) if y.grad else None
            for y, dual in zip(op.values, outputs, strict=True)
        ]
    func = sketch.function(filter(None, tangents))
    _reuse_results(func.body.block, primals, results)
    return _Recorded(func, [tangent is not None for tangent in tangents])


def _reuse_results(block: Block, primals: Sequence[Value | None], results: Sequence[Value]) -> None:
    """The op has run already. Running it again would also draw other random numbers."""
    for primal, result in zip(primals, results, strict=True):
        if primal and producer(primal):
            primal.ssa.replace_all_uses_with(result.ssa)
    for op in reversed(functions.ops_of(block)):
        if all(y.first_use is None for y in op.results):
            block.erase_op(op)
        elif op.effect is not Effect.NONE:
            raise Unsupported("the formula would repeat its effects")


def _batching_rule(
    sketch: Sketch,
    op: Op,
    batched: Sequence[bool],
    wanted: Sequence[bool],
    size: Size,
    randomness: str,
) -> _Recorded:
    operands = zip(sketch.operands(op, keeps_grad=False), dense_layouts(op), batched, strict=True)
    with _recording(sketch, tracks_grad=False) as recorder:
        fakes = [
            _fake(recorder, sketch, x, _batch_strides(x, stated) if is_batched else stated)
            for x, stated, is_batched in operands
        ]

        def for_one(_: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
            given = iter(tensors)
            own = [next(given) if has else x for x, has in zip(fakes, batched, strict=True)]
            return list(itertools.compress(_run(recorder, sketch, op, own), wanted))

        # A random op may have no operand that tells the size.
        whole = torch.empty([recorder.fakes.number(sketch.sizes(size))])
        tensors = torch.vmap(for_one, randomness=randomness)(
            whole, *itertools.compress(fakes, batched)
        )
        results = list(map(recorder.read, tensors))
    ranks = [y.ndim + 1 for y in itertools.compress(op.values, wanted)]
    if [y.ndim for y in results] != ranks:
        raise Unsupported("a shape function does not broadcast as its kernel does")
    func = sketch.function(results)
    functions.erase_dead_ops(func.body.block)
    return _Recorded(func, wanted)


def _batch_strides(x: SSAValue, stated: layouts.Strides | None) -> layouts.Strides | None:
    """The examples lie one after another."""
    return None if stated is None else (sizes.product(Value(x).shape[1:]) or 1, *stated)
