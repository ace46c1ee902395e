"""Builds the module for one Dynamo graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block

from fulgurite.capture.attention import write_out_backwards
from fulgurite.capture.data_assignments import drop_idle_assignments
from fulgurite.capture.data_symbols import DataSymbols
from fulgurite.capture.failures import keep_what_may_fail
from fulgurite.capture.inputs import (
    Input,
    bound_tensors,
    describe_carrier,
    describe_inputs,
    with_grad,
)
from fulgurite.capture.interpreter import GraphRecorder
from fulgurite.capture.legality import check_legality
from fulgurite.capture.names import Names
from fulgurite.capture.outputs import emit_outputs
from fulgurite.capture.recorder import Recorder
from fulgurite.capture.rng import RandomOpWatcher, RngChoice, choose_rng
from fulgurite.capture.steps import Step, StepRecorder, is_step
from fulgurite.capture.steps.outside import Outside
from fulgurite.capture.subclasses.boundary import Boundary
from fulgurite.capture.subclasses.dispatch import SeenByAutograd
from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.ir import definitions, functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.subclasses.convention import SubclassConvention
from fulgurite.runtime.subclasses.cotangents import SeenCotangents
from fulgurite.torch_internals import transforms


@attrs.frozen
class Captured:
    module: ModuleOp
    # The last arguments of @main, which are the same tensors at every call.
    bound: Sequence[torch.Tensor]
    # The inputs that arrive as a tensor, and that @main takes as a float.
    boxed: Sequence[int]
    # Dynamo's symbolic number for each of the module's symbols.
    symbols: Mapping[str, Any]
    rng_choice: RngChoice | None
    step: Step | None = None
    # None if @main takes the graph's inputs and gives its results as they are.
    subclasses: SubclassConvention | None = None


def capture(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    names: Names,
    differentiated: Sequence[bool] | None = None,
    seen: SeenCotangents | None = None,
) -> Captured:
    """Raises `Unsupported` if the module could not behave as the graph does.

    Under the caller's transforms, `differentiated` says which of the examples get `grad`.
    """
    drop_idle_assignments(graph)
    check_legality(graph)
    try:
        return _capture(graph, examples, names, differentiated, None)
    except SeenByAutograd:
        if differentiated is not None:
            raise
    return _capture(graph, examples, names, None, SeenCotangents() if seen is None else seen)


def _capture(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    names: Names,
    differentiated: Sequence[bool] | None,
    seen: SeenCotangents | None,
) -> Captured:
    """With `seen`, the ops get no `grad`, and PyTorch's own backward is recorded after them."""
    inputs, symbols = describe_inputs(graph, examples, names)
    flags = differentiated or ([] if seen is None else [False] * len(inputs))
    inputs[: len(flags)] = map(with_grad, inputs, flags)
    bound = bound_tensors(graph)
    module, block = ModuleOp([]), Block(arg_types=[described.type for described in inputs])
    builder = Builder(module, block)
    builder.facts.set_hints(symbols.hints)
    builder.facts.set_guards(symbols.guards())
    recorder = RandomOpWatcher(builder, tracks_grad=seen is None)
    recorder.follows_autograd, grad_mode = seen is not None, torch.is_grad_enabled()
    graphs = GraphRecorder(recorder, names.of_node)
    edge = Boundary(graph, examples, graphs)
    if is_step(graph) and edge.has_subclasses:
        raise Unsupported("it has a subclass of Tensor beside a call of backward() or an optimizer")
    if seen is None and differentiated is None and not transforms.has_transform(graph):
        recorder.data = DataSymbols(recorder)
    with graphs.recording():
        leaves = [_bind(recorder, *pair) for pair in zip(inputs, block.args, strict=True)]
        fakes = edge.inputs(leaves, symbols)
        graphs.bound = dict(zip(map(id, bound), fakes[len(examples) :], strict=True))
        step = None
        if is_step(graph):
            outside = Outside(recorder, symbols, inputs, leaves, [*examples, *bound])
            graphs.steps = StepRecorder(graphs, outside)
        outputs = graphs.run(graph, *fakes)
        if graphs.steps:
            outputs, step = graphs.steps.finish(outputs)
        graphs.gradients.check(outputs)
        graphs.edges.check_sharing(outputs)
        results = edge.results(outputs)
        shown = [*results, *graphs.hooks.views_behind(results)]
        returned = emit_outputs(recorder, leaves, shown)[: len(results)]
        if torch.is_grad_enabled() != grad_mode:
            boundary.set_grad_enabled(not grad_mode)
        if seen is not None:
            if _has_gradients(block):
                raise Unsupported("it has subclasses, and uses autograd itself")
            returned += edge.record_backward(seen)
            inputs += map(describe_carrier, block.arg_types[len(inputs) :])
        convention = edge.convention()
    block.add_op(ReturnOp(*(value.ssa for value in returned)))
    graphs.hooks.finish(block)
    keep_what_may_fail(module, block)
    functions.erase_dead_ops(block)
    write_out_backwards(module, block)
    if not _has_gradients(block):
        block = _without_gradients(block)
    for described, arg in zip(inputs, block.args, strict=True):
        arg.name_hint = described.name
    _add_main(module, block, inputs)
    if graphs.applications:
        outlining.erase_unused_functions(module)
    has_own_gradient = _has_gradients(block) and not recorder.samples_without_grad
    rng_choice = choose_rng(module, has_own_gradient=has_own_gradient and not flags)
    for func in functions.functions(module):
        outlining.outline(module, func.body.block)
        outlining.form_checkpoints(func.body.block)
    if recorder.fakes.has_data_symbols:  # A new region starts with the sizes that it reads.
        definitions.place_after_definitions(module)
    boxed = [index for index, described in enumerate(inputs) if described.is_boxed]
    return Captured(module, bound, boxed, symbols.numbers, rng_choice, step, convention)


def _bind(recorder: Recorder, described: Input, arg: Any) -> Any:
    if isinstance(described.type, TensorType):
        return recorder.bind(Value(arg), described.strides, is_leaf=described.is_leaf)
    return recorder.bind_scalar(Value(arg), described.expression)


def _has_gradients(block: Block) -> bool:
    ops = (op for op in functions.ops_of(block) if op.operator is not boundary.write_back)
    return any(has_grad(type) for op in ops for type in op.result_types)


def _without_gradients(block: Block) -> Block:
    plain = Block(arg_types=map(without_grad, block.arg_types))
    autograd.copy_without_gradients(
        block.ops, plain, dict(zip(block.args, plain.args, strict=True))
    )
    return plain


def _add_main(module: ModuleOp, block: Block, inputs: Sequence[Input]) -> None:
    main: FuncOp = functions.add_function(module, "main", block)
    functions.set_argument_attributes(main, [_attributes(described) for described in inputs])
    functions.move_to_front(main)


def _attributes(described: Input) -> dict[str, Attribute]:
    if isinstance(described.type, TensorType):
        contiguous = described.strides == layouts.dense_strides(described.type.shape)
        stated = {} if contiguous else {layouts.STRIDES: LiteralAttr.of(described.strides)}
        kind, name = described.weight or (None, "")
        return {kind: StringAttr(name), **stated} if kind else {**stated}
    is_symbol = sizes.is_symbolic(described.expression) and described.expression.is_Symbol
    return {functions.SYMBOL: StringAttr(described.expression.name)} if is_symbol else {}
