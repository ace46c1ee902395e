"""Emits the ops of an ordinary PyTorch function, spelled as capture spells them."""

import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, BlockArgument

from fulgurite import torch_internals as internals
from fulgurite.capture.locations import innermost
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import constants, control
from fulgurite.dialects.torch.autograd import detach
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import PassFailed, Unsupported
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value, is_tensor

# A float that comes from another function is traced as a symbol with a number from here on.
_FIRST_UNNAMED = 10**8
_INDEXING = {torch.Tensor.__getitem__: operator.getitem, torch.Tensor.__setitem__: operator.setitem}


def emit(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Emit the ops that a PyTorch function runs, and return its results as `Value`s.

    The function gets a tensor without data for each `Value`, also inside of lists. It runs with
    grad enabled and autocast off. What it asks about symbolic sizes becomes a guard. A real
    tensor that it closes over is copied, as a constant.
    """
    return trace(function, arguments, named, current_builder().module).inline()


@attrs.frozen
class Trace:
    """One call of a function. Making it has not changed the module."""

    # It takes `operands`, and returns the `Value`s of `returned`.
    block: Block
    operands: Sequence[Value]
    returned: Any
    # What the function has taken to be true of the symbols.
    assumptions: Sequence[Size]

    def inline(self) -> Any:
        """Emit it at the current builder."""
        builder = current_builder()
        for condition in self.assumptions:
            builder.facts.assume(condition)
        given = zip(self.block.args, (x.ssa for x in self.operands), strict=True)
        results = map(Value, builder.inline(self.block, dict(given)))
        return internals.tree_map(
            lambda y: next(results) if isinstance(y, Value) else y, self.returned
        )


def trace(function: Callable[..., Any], arguments: Any, named: Any, module: ModuleOp) -> Trace:
    tracer = _Tracer(module)
    try:
        return tracer.run(function, arguments, named)
    except Unsupported as reason:
        frames = traceback.extract_tb((reason.__context__ or reason).__traceback__)
        code = getattr(function, "__code__", None)
        stack = [(code.co_filename, code.co_firstlineno)] if code else []
        place = innermost([*stack, *((frame.filename, frame.lineno or 0) for frame in frames)])
        name = getattr(function, "__name__", type(function).__name__)
        raise PassFailed(f"cannot trace {name}: {reason}", place) from reason


def expression_in_region(scalar: Value) -> Size | None:
    """A scalar in terms of the module's symbols, also one that a checkpoint was given."""
    while isinstance(arg := scalar.ssa, BlockArgument):
        owner = arg.block.parent_op()
        if not isinstance(owner, Op) or owner.operator is not control.checkpoint:
            break
        scalar = Value(owner.operands[arg.index])
    return expression_of(scalar)


class _Tracer(TorchFunctionMode):
    """Hands each call of PyTorch to capture, as if it were a node of a Dynamo graph."""

    def __init__(self, module: ModuleOp) -> None:
        super().__init__()
        from fulgurite.capture.interpreter import GraphRecorder  # It imports Dynamo.

        self._block, self._operands = Block(), list[Value]()
        self._builder = Builder(ModuleOp([], dict(module.attributes)), self._block)
        self._recorder = Recorder(self._builder, tracks_grad=True)
        self._graphs = GraphRecorder(self._recorder)
        self._tensors: list[torch.Tensor] = []
        self._constants: dict[torch.Tensor, torch.Tensor] = {}
        self._unnamed: set[str] = set()

    def run(self, function: Callable[..., Any], arguments: Any, named: Any) -> Trace:
        known, recorder = len(self._builder.facts.assumptions), self._recorder
        with (
            internals.without_dispatch_modes(),
            internals.autograd_available(),
            self._graphs.recording(),
        ):
            arguments, named = internals.tree_map(self._bind, (arguments, named))
            with self:
                results = function(*arguments, **named)
            given = (*self._tensors, *self._constants.values())
            if any(recorder.slot(x).memory.writes for x in given):
                raise Unsupported("it writes to a tensor that it has not made; return a new one")
            returned = internals.tree_map(self._read, results)
        values = [y.ssa for y in internals.tree_leaves(returned) if isinstance(y, Value)]
        self._block.add_op(ReturnOp(*values))
        functions.erase_dead_ops(self._block)
        assumptions = self._builder.facts.assumptions[known:]
        if self._unnamed & sizes.symbols_in(assumptions):
            raise Unsupported("it needs the value of a float that changes from call to call")
        return Trace(self._block, self._operands, returned, assumptions)

    def _bind(self, given: Any) -> Any:
        if isinstance(given, torch.Tensor):
            raise Unsupported("it is given a real tensor, not a Value")
        if not isinstance(given, Value):
            return self._recorder.fakes.number(given)
        self._operands.append(given)
        parameter = Value(self._block.insert_arg(given.ssa.type, len(self._block.args)))
        if given.is_tensor:
            self._tensors.append(self._recorder.bind(parameter, is_leaf=not given.grad))
            return self._tensors[-1]
        if (expression := expression_in_region(given)) is None:
            if getattr(given.ssa.type, "dtype", None) != torch.float64:
                raise Unsupported(f"it is given a {given} that no symbol stands for")
            self._unnamed.add(name := f"k{_FIRST_UNNAMED + len(self._unnamed)}")
            expression = sizes.symbol(name)
        return self._recorder.bind_scalar(parameter, expression)

    def _read(self, item: Any) -> Any:
        if isinstance(item, torch.Size):
            return tuple(map(self._recorder.read, item))
        return self._recorder.read(self._traced(item))

    def _traced(self, item: Any) -> Any:
        """What the recorder can take in place of an argument or a result."""
        if not isinstance(item, torch.Tensor):
            return item
        if not isinstance(item, internals.FakeTensor):
            return self._constant(item)
        if item.grad_fn is not None and not self._recorder.read(item).grad:
            raise Unsupported(
                "it calls an autograd.Function, whose backward would be lost; "
                "use torch.library.custom_op or fulgurite.kernel_op"
            )
        return item

    def _constant(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad or isinstance(x, nn.Parameter) or not internals.has_plain_storage(x):
            raise Unsupported("it closes over a tensor that cannot be a constant; pass in a Value")
        if x not in self._constants:
            self._constants[x] = self._recorder.bind(constants.written_out(x))
        return self._constants[x]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.tree_map(self._traced, (args, kwargs))
        if isinstance(func, Operator):
            return self._call_operator(func, args, kwargs or {})
        self._recorder.target = func
        result = self._graphs.call_function(_INDEXING.get(func, func), list(args), kwargs or {})
        self._recorder.settle()
        return result

    def _call_operator(self, called: Operator, args: Any, kwargs: Any) -> Any:
        """One that a user has defined, which PyTorch does not know."""

        def as_operand(item: Any) -> Any:
            x = self._read(item)
            return detach(x) if is_tensor(x) and not torch.is_grad_enabled() else x

        args, kwargs = internals.tree_map(as_operand, (args, kwargs))
        return internals.tree_map(
            lambda y: self._recorder.bind(y, is_leaf=not y.grad) if is_tensor(y) else y,
            called(*args, **kwargs),
        )
