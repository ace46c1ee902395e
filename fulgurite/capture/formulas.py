"""The gradient of any ATen or custom op, got by recording what PyTorch's own formula does."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.aten import Aten, map_arguments, signature_of
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Effect, Op, argument_for, source_line
from fulgurite.ir.renaming import derived_once
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value

# The block takes the op's operands, its results and the cotangents. It returns the gradients of
# the operands at those positions.
_Formula = tuple[Block, Sequence[int]]


class Formulas:
    """Records each distinct op once, since a model repeats a few dozen of them."""

    def __init__(self, *, create_graph: bool = False) -> None:
        """With `create_graph`, some formulas avoid kernels that have no derivative."""
        self.create_graph = create_graph
        self._recorded: dict[Any, _Formula] = {}
        self._alike: dict[Any, Any] = {}

    def emit(
        self,
        op: Op,
        forward: Sequence[SSAValue],
        cotangents: Sequence[Value | None],
        wanted: tuple[bool, ...],
    ) -> dict[int, Value]:
        """The gradients of the `wanted` operands. `forward` is the op's operands and results."""
        given = tuple(cotangent is not None for cotangent in cotangents)
        strides = op.attributes.get(layouts.STRIDES)
        key = op.operator, signature_of(op.arguments), strides, given, wanted
        if key not in self._recorded:
            record = functools.partial(_record, op, given, wanted, self.create_graph)
            self._recorded[key] = derived_once(self._alike, key, current_builder().facts, record)
        block, operands = self._recorded[key]
        actual = (*forward, *(cotangent.ssa for cotangent in cotangents if cotangent is not None))
        gradients = current_builder().inline(block, dict(zip(block.args, actual, strict=True)))
        return dict(zip(operands, map(Value, gradients), strict=True))


def _record(op: Op, given: Sequence[bool], wanted: Sequence[bool], create_graph: bool) -> _Formula:
    operator = op.operator
    if not isinstance(operator, Aten):
        raise Unsupported(f"{source_line(op)}: {op.name} has no gradient rule")
    seeded = [type for type, has in zip(op.result_types, given, strict=True) if has]
    block = Block(arg_types=map(without_grad, (*op.operand_types, *op.result_types, *seeded)))
    builder = Builder(current_builder().module, block)
    recorder = Recorder(builder, tracks_grad=False, sees_user_code=False)
    parameters = map(Value, block.args)
    leaves: dict[int, torch.Tensor] = {}
    operands = enumerate(layouts.operand_strides(op))

    def fake_for(operand: SSAValue) -> Any:
        (index, strides), parameter, argument = (
            next(operands),
            next(parameters),
            argument_for(operand),
        )
        if not isinstance(argument, Value):
            return argument
        if not argument.is_tensor:
            return recorder.bind_scalar(parameter, expression_of(argument))
        fake = recorder.bind(parameter, strides)
        if has_grad(operand.type):
            fake.requires_grad_()
        if wanted[index]:
            leaves[index] = fake
        return fake

    def as_number(leaf: Any) -> Any:
        return recorder.fakes.number(leaf) if sizes.is_symbolic(leaf) else leaf

    # With one thread, the engine runs the formula here, where the recorder is.
    single_thread = torch.autograd.set_multithreading_enabled(False)
    with single_thread, internals.autograd_available(), recorder.recording():
        outputs = operator.dispatch_on_copies(*map_arguments(as_number, op.substitute(fake_for)))
        map_arguments(recorder.read, outputs)  # A view is emitted only when it is read.
        results = [next(parameters).ssa for _ in op.results]
        outputs = [output for output, has in zip(outputs, given, strict=True) if has]
        cotangents = [recorder.bind(next(parameters), _layout(recorder, y)) for y in outputs]
        try:
            grads = torch.autograd.grad(
                outputs,
                [*leaves.values()],
                cotangents,
                allow_unused=True,
                create_graph=create_graph,
            )
        except (RuntimeError, TypeError) as error:
            reason = str(error).splitlines()[0]
            raise Unsupported(
                f"cannot trace the gradient of {operator.short_name}: {reason}"
            ) from error
        found = {
            index: recorder.read(g) for index, g in zip(leaves, grads, strict=True) if g is not None
        }
    block.add_op(ReturnOp(*(value.ssa for value in found.values())))
    _reuse_results(block, operator, results)
    return block, list(found)


def _layout(recorder: Recorder, output: torch.Tensor) -> layouts.Strides:
    """A cotangent is dense, in the order of its primal."""
    shape, strides = recorder.fakes.type(output).shape, recorder.fakes.strides(output)
    return layouts.dense_strides(shape, layouts.order_of(shape, strides, recorder.builder.facts))


def _reuse_results(block: Block, operator: Aten, results: Sequence[SSAValue]) -> None:
    """Forward has run already. Running it again would also draw other random numbers."""
    ops = functions.ops_of(block)
    if forward := next((op for op in ops if op.operator is operator), None):
        functions.replace_op(forward, results)
    elif any(op.effect is not Effect.NONE for op in ops):
        raise Unsupported(f"the gradient of {operator.short_name} would repeat its effects")
    functions.erase_dead_ops(block)
