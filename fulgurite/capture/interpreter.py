"""Runs a Dynamo graph on fake tensors under a recorder."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from xdsl.dialects.builtin import IntegerAttr, LocationAttr, StringAttr, UnitAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.attention import CHOSEN_ATTENTION
from fulgurite.capture.copies import Copies
from fulgurite.capture.custom_function import (
    Application,
    record_traced_function,
    recording_applications,
)
from fulgurite.capture.edge_values import EdgeValues
from fulgurite.capture.flex_attention import (
    index_under_vmap,
    record_flex_attention,
    unread_block_lists,
)
from fulgurite.capture.flow import RECORDERS, record_generic_scan
from fulgurite.capture.gradients import InnerGradients
from fulgurite.capture.hooks import HookSites
from fulgurite.capture.locations import blame, stack_of_node
from fulgurite.capture.recorder import Recorder
from fulgurite.capture.saved import SavedTensors
from fulgurite.capture.steps import StepRecorder
from fulgurite.capture.transforms import is_recorded
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.outlining import OUTLINE
from fulgurite.ir import sizes
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.ir.origins import origin, stack_in
from fulgurite.torch_internals import custom_functions, hooks, modes, subclasses, transforms
from fulgurite.torch_internals.faithful.flow import generic_scan
from fulgurite.torch_internals.faithful.regions import region_of
from fulgurite.torch_internals.faithful.steps.nodes import step_call

_FLOAT_ARITHMETIC = {
    getattr(operator, name): name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")
}


class GraphRecorder:
    """The modes that a graph switches, which last across its subgraphs."""

    def __init__(
        self,
        recorder: Recorder,
        module_of: Callable[[fx.Node], str] = lambda _: "",
        nesting: int = 0,
    ) -> None:
        """`nesting` counts the backwards of custom Functions that are being recorded."""
        self.recorder, self.module_of, self.nesting = recorder, module_of, nesting
        self.applications: list[Application] = []
        # The functions that have been made of their backwards, by kind and arguments.
        self.backwards: defaultdict[Any, list[FuncOp]] = defaultdict(list)
        # The fake for each tensor that the graph holds as an attribute, by its id.
        self.bound: dict[int, torch.Tensor] = {}
        self._in_modifier = self._has_applied = False
        self._autocasts: list[Any] = []
        self._checkpoints = itertools.count()
        self.saved, self.gradients = SavedTensors(recorder), InnerGradients(recorder)
        self.steps: StepRecorder | None = None
        self.edges = EdgeValues(recorder)
        self.hooks = HookSites(recorder, self.gradients)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record, and leave PyTorch's modes as they were, whatever the graph does."""
        self.recorder.slots.in_inference_mode = torch.is_inference_mode_enabled()
        grad_mode = torch.is_grad_enabled()
        was_dual = internals.in_transform()  # The caller's dual level cannot be set aside.
        try:
            # Inference mode would skip autograd, which expands composite ops for the recorder.
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(grad_mode),
                self.saved.watching(),
                self.recorder.recording(),
                transforms.transforms_ended(),
                transforms.as_plain_ops(),
                # With one thread, a transform's backward runs here, where the recorder is.
                torch.autograd.set_multithreading_enabled(False),
                modes.choice_of_attention_restored(),
            ):
                yield
                if internals.in_transform() and not was_dual:
                    raise UnsoundTrace("it has a graph break inside a transform or a dual level")
            if self._autocasts:
                raise Unsupported("it leaves an autocast region open")
        finally:
            while self._autocasts:
                internals.EXIT_AUTOCAST(self._autocasts.pop())
            # Autocast would otherwise keep its casts of fake weights.
            torch.clear_autocast_cache()

    def run(self, graph: fx.GraphModule, *inputs: Any) -> Any:
        arguments, env = iter(inputs), dict.fromkeys(unread_block_lists(graph.graph))
        copies = Copies(self.recorder, self.saved, self.hooks, self._locate)
        copied = copies.to_record(graph.graph, env)
        # A backward has to find the history of each layer.
        for node in graph.graph.nodes if self.steps else copied:
            if node in env:
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op.startswith("call_"):
                self._locate(node)
            if node.op == "placeholder":
                env[node] = next(arguments)
            elif node.op == "get_attr":
                bound = operator.attrgetter(str(node.target))(graph)
                env[node] = self.bound.get(id(bound), bound)
            else:
                self.recorder.begin_node(node.target)
                try:
                    with self._marking_region(node):
                        with self._around_untraced(node, map(env.get, node.all_input_nodes)):
                            run = functools.partial(self._call, node, list(args), dict(kwargs))
                            env[node] = self.edges.call(node, args, kwargs, run)
                        with modes.outside_of_transforms():
                            self.recorder.end_node()
                        self.hooks.note_result(node, env[node])
                except Unsupported as reason:
                    blame(reason, node)
                    raise
            if self.recorder.slots.in_inference_mode and torch.is_grad_enabled():
                raise Unsupported("it enables grad inside inference mode")

    def _locate(self, node: fx.Node) -> LocationAttr:
        """The ops from here on come from this node."""
        builder = self.recorder.builder
        # Where all frames are `torch.nn`'s own, Dynamo keeps none.
        stack = stack_of_node(node) or tuple(stack_in(builder.provenance.location))
        builder.provenance = builder.provenance._replace(
            location=origin(self.module_of(node), stack)
        )
        return builder.provenance.location

    def _around_untraced(self, node: fx.Node, given: Iterable[Any]) -> AbstractContextManager[Any]:
        """For code that Dynamo has not traced: a subclass's, or a Function under allow_in_graph."""
        is_trusted = subclasses.applies_a_function(node.target) or any(
            map(subclasses.is_wrapper_subclass, given)
        )
        if is_trusted and not self.recorder.follows_autograd:
            return recording_applications(self)
        # A subclass would see other ops than in eager, which only symbolic sizes can excuse.
        is_static = is_trusted and not self.recorder.builder.facts.has_symbols
        return subclasses.without_tracing_rules() if is_static else nullcontext()

    def _run_modifier(self, graph: fx.GraphModule, *inputs: Any) -> Any:
        """A `score_mod` or `mask_mod`."""
        self._in_modifier = True
        try:
            return self.run(graph, *inputs)
        finally:
            self._in_modifier = False

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if self.steps and step_call(node):
            return self.steps.record(node, args)
        if node.op == "call_method":
            if target == "item" and not isinstance(args[0], torch.Tensor):
                return args[0]  # Dynamo passes a changing float as a tensor.
            if target == "requires_grad_" and not internals.in_transform():
                return self.gradients.make_leaf(args[0])
            return getattr(args[0], target)(*args[1:], **kwargs)
        if not is_recorded(node, args, self.recorder.builder):
            return None
        if target is torch.autograd.grad:
            return self.gradients.record(args, kwargs, node.meta["example_value"])
        if target is hooks.hook_site:
            return self.hooks.record(node, *args)
        if target is hooks.junction and len(args) == 1:
            return self.hooks.junction_of_one(*args)
        self._has_applied |= (applies := custom_functions.APPLIES in node.meta)
        if applies or (self._has_applied and transforms.runs_backward(target)):
            with recording_applications(self):
                return target(*args, **kwargs)
        if target is generic_scan:
            return record_generic_scan(self, *args)
        if isinstance(target, internals.HigherOrderOperator):
            if internals.in_transform():
                raise Unsupported(f"it uses {target.name()} inside a transform")
            if target.name() == "flex_attention":
                return record_flex_attention(self._run_modifier, *args, **kwargs)
            if target.name() == "autograd_function_apply":
                return record_traced_function(self, node, args, kwargs)
            if record := RECORDERS.get(target.name()):
                return record(self, *args, **kwargs)
            return self._checkpoint(args[0], args[1:])
        return self.call_function(target, transforms.without_callers_levels(node, args), kwargs)

    def call_function(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if target in (F.one_hot, aten("one_hot").overload):  # Traced, it may check no index.
            return self._one_hot(*args, **kwargs)
        if target in (F.dropout, torch.dropout, aten("dropout").overload) and _drops_nothing(
            *args, **kwargs
        ):
            return args[0] if args else kwargs["input"]  # PyTorch's tracing rule makes a copy.
        if target is aten("_assert_tensor_metadata").overload:
            return None  # An exported graph has these. Tracing has checked it, and guards hold it.
        if target is operator.getitem and self._in_modifier and torch.is_tensor(args[0]):
            return index_under_vmap(*args)
        if target is modes.ALLOW_ATTENTION_KERNELS:
            self.recorder.builder.module.attributes[CHOSEN_ATTENTION] = UnitAttr()
        if target is internals.ENTER_AUTOCAST:
            self._autocasts.append(target(*args, **kwargs))
            return self._autocasts[-1]
        if target is internals.EXIT_AUTOCAST:
            self._autocasts.remove(args[0])
        if target is internals.ENTER_INFERENCE_MODE:
            return self._switch_inference(args[0], not args[0])
        if target is internals.EXIT_INFERENCE_MODE:
            return self._switch_inference(*args[0])
        args = list(internals.with_positions_selected(target, args))
        result = transforms.as_in_eager(target)(*args, **kwargs)
        is_data = target is internals.GET_DATA and not self.recorder.is_rehearsing
        if is_data and subclasses.is_wrapper_subclass(result):
            return result  # The versions of its leaves say nothing anyway.
        if is_data and (view := self.recorder.slot(transforms.unwrapped(result)).view):
            view.hides_writes = True
        if isinstance(result, torch.SymFloat) and target in _FLOAT_ARITHMETIC:
            return self._exactly(_FLOAT_ARITHMETIC[target], args)
        return result

    def _one_hot(self, input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
        if transforms.is_batched(input):  # Then eager checks none either.
            return F.one_hot(input, num_classes)
        with modes.outside_of_transforms():
            indices = transforms.unwrapped(input)
            result = self.recorder.record_whole(aten("one_hot"), indices, num_classes)
        # A transform lets code write only to what was made inside of it.
        return result.clone() if internals.in_transform() else result

    def _switch_inference(self, enabled: bool, grad_mode: bool) -> tuple[bool, bool]:
        before = self.recorder.slots.in_inference_mode, torch.is_grad_enabled()
        self.recorder.slots.in_inference_mode = enabled
        torch.set_grad_enabled(grad_mode)
        return before

    def _exactly(self, name: str, operands: list[Any]) -> Any:
        """Float arithmetic as it was written, which sympy would have reordered."""
        if any(isinstance(x, float) and x == 0 and math.copysign(1, x) < 0 for x in operands):
            raise Unsupported("it combines a changing float with -0.0")
        fakes = self.recorder.fakes
        return fakes.number(sizes.call(name, *map(fakes.size, operands)))

    @contextmanager
    def _marking_region(self, node: fx.Node) -> Iterator[None]:
        """A nested region is recorded in line, where views and writes can be followed."""
        block = self.recorder.builder.place
        assert isinstance(block, Block)
        before = block.last_op
        yield
        op, number = block.last_op, region_of(node)
        while number is not None and op is not None and op is not before:
            op.attributes[OUTLINE], op = StringAttr(f"region.{number}"), op.prev_op

    def _checkpoint(self, body: fx.GraphModule, args: list[Any]) -> Any:
        builder = self.recorder.builder
        outer = builder.provenance
        if outer.checkpoint is None:
            builder.provenance = outer._replace(
                checkpoint=IntegerAttr(next(self._checkpoints), i64)
            )
            self.recorder.keeps = internals.checkpoint_policy(body)
        outputs = self.run(body, *args)
        builder.provenance = outer
        if outer.checkpoint is None:
            self.recorder.keeps = None
        return outputs


def _drops_nothing(input: Any, p: Any = 0.5, training: bool = True, *_: Any, **named: Any) -> bool:
    return 0 <= p <= 1 and (p == 0 or not named.get("train", training))
