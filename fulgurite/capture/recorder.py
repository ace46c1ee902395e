"""Emits an op for each ATen call made on fake tensors.

The recorder sits below autograd and autocast, so it sees their casts and composite ops expanded.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from xdsl.dialects.builtin import LocationAttr, NoneType
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.capture import zero_tensors
from fulgurite.capture.calls import RENAMED, Call
from fulgurite.capture.data_symbols import DataSymbols
from fulgurite.capture.eager_dtypes import check_dtypes, eager_outcome
from fulgurite.capture.eager_layouts import EagerLayouts
from fulgurite.capture.expansions import note_expanded_linear
from fulgurite.capture.functionalize.slot_table import SlotTable, is_lazy
from fulgurite.capture.functionalize.slots import Memory, Slot
from fulgurite.capture.numbers import Numbers
from fulgurite.capture.subclasses.dispatch import SubclassDispatch
from fulgurite.capture.subclasses.views import OuterViews
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.aten import Aten, aten, map_arguments, operator_of
from fulgurite.dialects.torch.autograd import detach, linked_alias
from fulgurite.dialects.torch.fakes import SYMBOLIC, fakes_of
from fulgurite.ir import layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals import engine, subclasses, transforms

# Their schemas hide that they write to the running statistics.
_HIDDEN_WRITES = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_REBINDING = ("shallow_copy_data_", "set_data")
# Compiling a copy of an op for each of more examples would take longer than it could save.
_MAX_UNROLLED = 128
_UNTRACED_FUNCTION = "it calls a custom Function that Dynamo did not trace"


class Recorder(internals.TorchDispatchMode):
    def __init__(self, builder: Builder, *, tracks_grad: bool, sees_user_code: bool = True) -> None:
        super().__init__()
        self.builder, self.fakes = builder, fakes_of(builder.module)
        self.tracks_grad = tracks_grad
        self._sees_user_code = sees_user_code
        self.slots = SlotTable(builder, sees_user_code=sees_user_code)
        # What the graph's current node calls.
        self.target: object = None
        # The policy of the selective checkpoint region that is being recorded.
        self.keeps: Callable[..., bool] | None = None
        # Without it, an op whose sizes or numbers depend on data is refused.
        self.data: DataSymbols | None = None
        self._numbers = Numbers(builder.facts)
        self._selections: Counter[int] | None = None
        self._pending: Call | None = None
        # What the current node has made so far that had no history then.
        self._without_grad: list[torch.Tensor] = []
        self._muted = self.is_rehearsing = False
        self._layouts = EagerLayouts(self.fakes)
        self._subclasses, self.outer_views = SubclassDispatch(), OuterViews(self.fakes)
        # Whether backward will be recorded from PyTorch's graph, in place of `tracks_grad`.
        self.follows_autograd = False
        # Then, the number of the first autograd node that each of the graph's nodes may have made.
        self.origins: list[tuple[int, LocationAttr]] = []

    @property
    def grad_mode(self) -> bool:
        """Whether an op that is called now may give `grad`."""
        is_seen = self.tracks_grad and not self._subclasses.is_below_autograd
        return is_seen and torch.is_grad_enabled()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            self.builder,
            internals.with_eagers_kernels(),
            transforms.without_zero_tensor_kernels(),
            self.fakes.active(),
            self,
        ):
            yield
            self.settle()

    def bind(
        self, value: Value, strides: layouts.Strides | None = None, *, is_leaf: bool = True
    ) -> torch.Tensor:
        """A new fake tensor that stands for a block argument."""
        with internals.without_dispatch_modes(), torch.enable_grad():
            fake = self.fakes.tensor(value.type, strides)
            fake = fake if is_leaf else linked_alias(fake)
        self.slots.add_owner(fake, value).memory.argument = value
        return fake

    def bind_scalar(self, value: Value, expression: Size) -> Any:
        self._numbers.values[expression] = value
        return self.fakes.number(expression)

    def slot(self, tensor: torch.Tensor) -> Slot:
        self.settle()
        return self.slots[tensor]

    def memory(self, tensor: torch.Tensor) -> Memory | None:
        return self.slots[tensor].memory if tensor in self.slots else None

    def is_zero_tensor(self, item: Any) -> bool:
        memory = self.memory(item)
        return memory is not None and memory.is_zero_tensor

    def read(self, item: Any) -> Any:
        """What a tensor or symbolic number currently is in the IR."""
        if isinstance(item, torch.Tensor):
            return self.slot(item).read()
        return self._numbers.read(self.fakes.size(item)) if isinstance(item, SYMBOLIC) else item

    def record_whole(self, operator: Aten, *arguments: Any) -> Any:
        """Record one op for a call that PyTorch would expand into several."""
        if self.is_rehearsing:
            return operator.dispatch(*arguments)
        self.settle()

        def run() -> torch.Tensor:
            # Autograd would follow a write to a view back to its base, which the IR never sees.
            y = operator.dispatch(*arguments)
            is_view = internals.view_base(y) is not None
            return aten("_unsafe_view").dispatch(y, y.shape) if is_view else y

        self._muted = True
        try:
            return self._run(operator, arguments, run)
        finally:
            self._muted = False

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Meanwhile calls emit nothing. Their results have eager's types and strides."""
        self.settle()
        self._muted = self.is_rehearsing = True
        try:
            yield
        finally:
            self._muted = self.is_rehearsing = False

    def linear(self, input: Any, weight: Any, bias: Any = None) -> Any:
        """One op, not its transposes and reshapes. A checkpoint's policy has to see those.

        A transform has no rule for `linear` itself.
        """
        if self._muted or not self._sees_user_code or self._is_in_setup_context():
            return NotImplemented
        if self.follows_autograd or subclasses.has_subclass(type(x) for x in (input, weight, bias)):
            return NotImplemented
        if weight.ndim != 2 or self.keeps is not None or internals.in_transform():
            note_expanded_linear(self.builder)
            return NotImplemented
        return self.record_whole(aten("linear"), input, weight, bias)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        has_subclass = subclasses.has_subclass(types)
        is_outer = (
            has_subclass or self.follows_autograd
        ) and not self._subclasses.is_below_autograd
        if has_subclass:
            returned = self._subclasses.run(self, func, args, kwargs or {})
        else:
            returned = self._dispatch(func, types, args, kwargs)
        if is_outer and func.is_view:
            self.outer_views.note(func, args, kwargs, returned)
        return returned

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        if self._subclasses.is_below_autograd and subclasses.is_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        # Dynamo traces an optimizer's `addcmul_` to this. Outside of Inductor it means `a * b + c`.
        if str(func) == "prims.fma.default":
            product = self.__torch_dispatch__(aten("mul.Tensor").overload, types, args[:2])
            func, args = aten("add.Tensor").overload, (product, args[2])
        if self.is_rehearsing and self.data:
            args = self.data.for_rehearsal(func, args)
        run = functools.partial(func, *args, **(kwargs or {}))
        if self.is_rehearsing and not _only_asks(func):
            operator = operator_of(func)
            return self._layouts.corrected(operator, operator.bind(args, kwargs or {}), run())
        if self._muted or self._is_in_setup_context():
            return run()
        if self.data and (result := self.data.record(func, args, kwargs)) is not NotImplemented:
            return result
        if _only_asks(func):
            return run()
        with self.builder:
            self.settle()
            operator = operator_of(func)
            if operator.short_name in ("lift_fresh", "lift_fresh_copy"):
                return self._constant(args[0], run())
            returned = self._run(operator, operator.bind(args, kwargs or {}), run)
            if self._pending is not None and self.keeps is not None:
                with internals.without_dispatch_modes():
                    self._pending.is_kept = self.keeps(returned, func, *args, **(kwargs or {}))
            return returned

    def _constant(self, tensor: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, internals.FakeTensor):
            self.slots.add_owner(fake, self.read(tensor))
            return fake
        with internals.without_dispatch_modes():
            values = tensor.reshape(-1).tolist()
        self.slots.add_owner(
            fake, scalars.literal(values, tuple(tensor.shape), tensor.dtype, fake.device)
        )
        return fake

    def run(self, operator: Aten, tensors: Sequence[Any], run: Any = None) -> Any:
        """Record a call as it is. `run` makes it on the fakes, if that takes more than dispatch."""
        self.settle()
        return self._run(operator, tensors, run or functools.partial(operator.dispatch, *tensors))

    def _run(self, operator: Aten, tensors: Sequence[Any], run: Callable[[], Any]) -> Any:
        name = operator.short_name
        if name in _HIDDEN_WRITES and tensors[3] is not None and tensors[5]:
            raise Unsupported(f"{name} writes to its running statistics without saying so")
        if name in _REBINDING:
            raise Unsupported(f"{name} gives a tensor other memory")
        grad_mode = self.grad_mode
        if torch.Tag.inplace_view in operator.overload.tags:
            return self.slots.change_view(operator, tensors, run, grad_mode)
        if operator.is_view and isinstance(tensors[0], complex):  # A formula conjugates a scalar.
            fake = run()
            number = scalars.literal([tensors[0]], (), fake.dtype, fake.device)
            self.slots.add_owner(fake, operator(number, *tensors[1:]))
            return fake
        if name == "_to_copy" and not isinstance(tensors[0], torch.Tensor):  # `vmap` casts numbers.
            fake = run()
            options = {"dtype": fake.dtype, "device": fake.device}
            self.slots.add_owner(fake, aten("scalar_tensor")(self.read(tensors[0]), **options))
            return fake
        if name == "select.int":
            self._count_selection(tensors[0])
        if operator.is_view and name not in RENAMED:
            return self.slots.add_views(operator, tensors, run(), grad_mode)
        arguments = map_arguments(self.read, tensors)
        unseen = any(
            isinstance(tensor, torch.Tensor) and tensor.requires_grad and not value.grad
            for tensor, value in zip(flatten(tensors), flatten(arguments), strict=True)
        )
        outcome = eager_outcome(operator, tensors, self.fakes)
        if self._sees_user_code and outcome.refusal:
            raise Unsupported(f"eager refuses {name}: {outcome.refusal}")
        returned = self._layouts.corrected(operator, tensors, run())
        check_dtypes(operator, returned, outcome)
        is_zero = self.is_zero_tensor
        returned = zero_tensors.as_in_eager(operator, tensors, returned, is_zero)
        gives_zeros = zero_tensors.gives_zeros(operator, tensors, is_zero)
        for tensor in operator.fresh_results(returned):
            # Autograd has yet to decide. Some shape functions copy the flag of an operand.
            if tensor is not None and tensor.requires_grad and tensor.is_leaf:
                tensor.requires_grad = False
        self._pending = Call(operator, tensors, arguments, returned, grad_mode, unseen, gives_zeros)
        return returned

    def settle(self) -> None:
        """Emit the last call. Do this before anything reads a slot."""
        call, self._pending = self._pending, None
        if call is None:
            return
        operator = call.operator
        fresh, written = operator.fresh_results(call.returned), call.written
        types = [self._result_type(call, tensor, is_written=False) for tensor in fresh]
        types += [self._result_type(call, tensor, is_written=True) for tensor in written]
        if any(map(has_grad, types)):
            values = [leaf for leaf in flatten(call.arguments) if isinstance(leaf, Value)]
            is_unseen = call.has_unseen_history or not any(value.grad for value in values)
            # Forward mode expands some ops, and then gives the last results their history.
            if is_unseen and self._sees_user_code:
                raise Unsupported(
                    f"{operator.short_name} requires grad in a way that is not traced"
                )
        elif not call.grad_mode:
            call.arguments = map_arguments(_detached, call.arguments)
        origin = self.builder.provenance
        self.builder.provenance = origin._replace(kept=call.is_kept)
        results = call.emit(types, self.slots)
        self.builder.provenance = origin
        is_zero_tensor = zero_tensors.gives_zero_tensor(operator, call.tensors, self.is_zero_tensor)
        for tensor, value in zip(fresh, results, strict=False):
            if tensor is not None:
                self.slots.add_owner(tensor, value).memory.is_zero_tensor = is_zero_tensor
                if not value.grad:
                    self._without_grad.append(tensor)
        for tensor, value in zip(written, results[len(fresh) :], strict=True):
            self.slots.write(operator, call.tensors, tensor, value, call.grad_mode)

    def _is_target(self, call: Call) -> bool:
        """Whether a call is of the custom op that the graph's current node names."""
        overload = call.operator.overload
        return overload.namespace != "aten" and self.target in (overload, overload.overloadpacket)

    def _is_in_setup_context(self) -> bool:
        """That of a custom op, which backward records. `apply` switches forward mode off for it."""
        follows_the_op = self._pending is not None and self._is_target(self._pending)
        return follows_the_op and not transforms.is_forward_grad_enabled()

    def begin_node(self, target: object) -> None:
        self.target = target
        if self.follows_autograd:
            self.origins.append((engine.next_node_number(), self.builder.provenance.location))
        self._selections = Counter() if "vmap" in transforms.kinds_of_levels() else None

    def _count_selection(self, tensor: torch.Tensor) -> None:
        """Where `vmap` has no rule for an op, it selects each example and runs the op on that."""
        if self._selections is not None:
            self._selections[id(tensor)] += 1
            if self._selections[id(tensor)] > _MAX_UNROLLED:
                raise Unsupported(
                    f"vmap has no rule for an op, and loops over more than {_MAX_UNROLLED} examples"
                )

    def end_node(self) -> None:
        self.settle()
        unseen = [tensor for tensor in self._without_grad if not tensor.is_leaf]
        self._without_grad.clear()
        if self.tracks_grad and not all(self.slot(tensor).read().grad for tensor in unseen):
            raise Unsupported(_UNTRACED_FUNCTION)

    def _result_type(self, call: Call, tensor: Any, *, is_written: bool) -> Attribute:
        if tensor is None:
            return NoneType()
        grad = self.tracks_grad and tensor.requires_grad and (call.grad_mode or not is_written)
        # PyTorch resolves a lazy conjugate or negation by a clone that autograd does not see.
        if call.operator is aten("clone") and is_lazy(call.tensors[0]):
            return self.fakes.type(tensor, call.grad_mode and call.arguments[0].grad)
        # A custom op's own gradient can be recorded later; that of a Function around it cannot.
        # Autograd may hold the lock on a written view's history, while it replays that view here.
        is_exempt = self._is_target(call) or is_written
        if grad and not is_exempt and internals.has_python_backward(tensor):
            raise Unsupported(_UNTRACED_FUNCTION)
        return self.fakes.type(tensor, grad)


def _detached(leaf: Any) -> Any:
    return detach(leaf) if is_tensor(leaf) else leaf


@functools.cache
def _only_asks(overload: internals.OpOverload) -> bool:
    """Whether an op only reports something about its operands, such as a size."""
    schema = internals.schema(overload)
    kinds = ["Tensor" in str(result.type) for result in schema.returns]
    if overload.namespace not in ("aten", "prim") and not all(kinds):
        raise Unsupported(f"{overload} returns something other than tensors")
    return bool(kinds) and not any(kinds) and not schema.is_mutable
